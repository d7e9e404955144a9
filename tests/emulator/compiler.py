"""Rendered CUDA or HIP source, compiled for the host."""

import ctypes
import functools
import re
import subprocess
from pathlib import Path

from smm._compilers import Compiler, compile_file
from smm._core import cache

PRIMITIVES = re.compile(
    r"// ---- Primitives of the platform ----.*?// ---- End of the primitives ----", re.DOTALL
)

_KERNEL = re.compile(
    r'extern "C" __global__ void\s+(?:__launch_bounds__\((?P<bounds>[^)]*)\)\s*)?'
    r"(?P<name>\w+)\((?P<parameters>[^{]*)\)\s*\{"
)
_DESCRIBED_KERNEL = r"""extern "C" void \g<name>(\g<parameters>);
extern "C" const emulator::Kernel \g<name>_emulated = {
    [] { emulator::call(\g<name>); }, emulator::most_threads(\g<bounds>)};
\g<0>"""

_FOLDER = Path(__file__).parent
_COMMAND = ("g++", "-std=c++17", "-fPIC", "-shared", "-pipe")
# Without optimisation a kernel compiles quickly, and each call and access stays as it is written.
_KERNEL_FLAGS = (
    "-O0",
    "-D__HIPCC_RTC__",
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "-fno-exceptions",
    "-nostdlib",
    "-Wl,-Bsymbolic",
)
# Both protections would take a jump to another fiber for a damaged stack.
_RUNTIME_FLAGS = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-semantic-interposition")


class HostCompiler(Compiler):
    """GCC's C++ compiler, with device.h ahead of the source in place of its primitives."""

    suffix = ".so"
    bundle = 16

    def __init__(self, flags=_KERNEL_FLAGS):
        about = subprocess.check_output([_COMMAND[0], "--version"], text=True)
        self.version = about.partition("\n")[0]
        self._command, self._header = (*_COMMAND, *flags), (_FOLDER / "device.h").read_text()
        self.identity = (self.version, *self._command, self._header, _DESCRIBED_KERNEL)

    def compile(self, source):
        source = _KERNEL.sub(_DESCRIBED_KERNEL, PRIMITIVES.sub("", source))
        remedy = "The emulator needs GCC, and a version in device.h of each primitive."
        return compile_file(self._command, self._header + source, "kernel.cpp", remedy)


@functools.cache
def runtime():
    """Return the library that runs launches. Its calls keep Python's lock, so they take turns."""
    binary = HostCompiler(_RUNTIME_FLAGS).build((_FOLDER / "runtime.cpp").read_text())
    library = load_library(binary, ctypes.RTLD_GLOBAL)
    library.emulator_add_array.argtypes = ctypes.c_size_t, ctypes.c_size_t
    library.emulator_remove_array.argtypes = (ctypes.c_size_t,)
    library.emulator_holds.argtypes = ctypes.c_size_t, ctypes.c_size_t
    library.emulator_run.restype = ctypes.c_char_p
    return library


@functools.cache
def load_library(binary, mode=ctypes.RTLD_LOCAL):
    with cache.executable_scratch() as folder:
        path = Path(folder, "emulated.so")
        path.write_bytes(binary)
        return ctypes.PyDLL(str(path), mode)
