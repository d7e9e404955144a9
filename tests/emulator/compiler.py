"""Rendered CUDA or HIP source, compiled for the host."""

import ctypes
import functools
import re
import subprocess
from pathlib import Path

from smm._codegen.building import Compiler
from smm._codegen.compilers import compile_file
from smm._devices import cpu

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
extern "C" const auto \g<name>_argument_bytes = argument_bytes(\g<name>);
extern "C" const auto \g<name>_argument_alignments = argument_alignments(\g<name>);
\g<0>"""
# Only the stand-in runtimes need these: each argument's size and alignment, and the gate's clocks.
_FOR_STAND_INS = """
struct ArgumentBytes { unsigned char each[32]; };
template <class... Arguments>
constexpr ArgumentBytes argument_bytes(void (*)(Arguments...)) { return {sizeof(Arguments)...}; }
template <class... Arguments>
constexpr ArgumentBytes argument_alignments(void (*)(Arguments...)) {
  return {alignof(Arguments)...};
}
inline long long wall_clock64() { static long long ticks; return ticks += 100000; }
inline long long clock64() { return 20 * wall_clock64(); }
"""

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

    platform, suffix = "cuda", ".so"
    bundle = 16

    def __init__(self, flags=_KERNEL_FLAGS):
        about = subprocess.check_output([_COMMAND[0], "--version"], text=True)
        self.version = about.partition("\n")[0]
        self._command = (*_COMMAND, *flags)
        self._header = (_FOLDER / "device.h").read_text() + _FOR_STAND_INS
        self.identity = (self.version, *self._command, self._header, _DESCRIBED_KERNEL)

    def compile(self, source):
        source = _KERNEL.sub(_DESCRIBED_KERNEL, PRIMITIVES.sub("", source))
        remedy = "The emulator needs GCC, and a version in device.h of each primitive."
        return compile_file(self._command, self._header + source, "kernel.cpp", remedy)


@functools.cache
def runtime():
    """Return the library that runs launches. Its calls keep Python's lock, so they take turns."""
    source = "".join((_FOLDER / name).read_text() for name in ("ordering.h", "runtime.cpp"))
    binary = HostCompiler(_RUNTIME_FLAGS).build(source)
    library = load_library(binary, ctypes.RTLD_GLOBAL)
    library.emulator_add_array.argtypes = ctypes.c_size_t, ctypes.c_size_t
    library.emulator_remove_array.argtypes = (ctypes.c_size_t,)
    library.emulator_holds.argtypes = ctypes.c_size_t, ctypes.c_size_t
    library.emulator_evicted_first.argtypes = (ctypes.c_size_t,)
    library.emulator_run.restype = ctypes.c_char_p
    return library


@functools.cache
def load_library(binary, mode=ctypes.RTLD_LOCAL):
    return cpu.load_library(binary, functools.partial(ctypes.PyDLL, mode=mode))
