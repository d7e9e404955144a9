"""Generated libraries, built with CMake or for the emulator, and called through ctypes."""

import ctypes
import re
import shutil
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from cases import get, put
from emulator.device import run_kernel

from smm._codegen.source import Declarations, Number, Source
from smm._commands import generate
from smm._core.checks import DTYPES
from smm._core.libraries import operand
from smm._core.threads import core_count

# Of the host functions: i is an int, and p a pointer or a size.
_FUNCTIONS = {
    "smm_multiply": "iiiippppip",
    "smm_multiply_tasks": "ipppppip",
    "smm_transpose": "iiippip",
    "smm_allocate": "pp",
    "smm_free": "p",
    "smm_synchronize": "p",
    "libsmm_acc_process": "ppiipppiiiiipp",
    "libsmm_acc_transpose": "piipiiiip",
    "c_calculate_norms": "pipppp",
}
_NUMBERS = dict(zip("dszc", DTYPES, strict=True))


def declared_in(text, name):
    """Return the arguments in a kernel's prototype."""
    letter = re.match("smm_(.)_", name)
    declare = Declarations(element=_NUMBERS[letter[1]] if letter else "float64")
    declare.arguments(re.search(rf"\b{name}\(([^)]+)\)", text)[1])
    return declare.declared


def run(*command):
    """Return the output of a program that must succeed. A missing tool skips the test."""
    if isinstance(command[0], str) and not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_project(folder, *arguments):
    with pytest.raises(SystemExit) as ending:
        generate.main([*map(str, arguments), "--library", str(folder)])
    assert ending.value.code == 0
    return folder


def build(project, *options):
    run("cmake", "-S", project, "-B", project / "build", *options)
    run("cmake", "--build", project / "build", "-j", str(core_count()))
    return project / "build"


class Library:
    """Its methods are the C functions. They take the back end's arrays in place of pointers."""

    def __init__(self, path, backend):
        self.backend, self.binary = backend, ctypes.CDLL(str(path))
        self.binary.smm_message.restype = c_char_p
        for name, codes in _FUNCTIONS.items():
            getattr(self.binary, name).argtypes = [c_int if c == "i" else c_void_p for c in codes]

    def __getattr__(self, name):
        def plain(x):
            return operand("array", x).pointer if hasattr(x, "shape") else x

        return lambda *arguments: getattr(self.binary, name)(*map(plain, arguments))

    def put(self, *arrays):
        copies = [put(self.backend, array.copy()) for array in arrays]
        self.backend.synchronize()
        return copies

    def get(self, array, stream=None):
        """Wait for that stream alone, so that work on a wrong one may show."""
        assert self.smm_synchronize(stream) == 0
        return get(self.backend, array)


class Launch(NamedTuple):
    name: str
    stream: int | None
    geometry: tuple[int, int, int]
    arguments: list


class _Hooks(ctypes.Structure):
    _fields_ = (
        (
            "launch",
            CFUNCTYPE(c_int, c_char_p, c_uint, c_uint, c_size_t, POINTER(c_void_p), c_void_p),
        ),
        ("allow_shared", CFUNCTYPE(None, c_char_p, c_int)),
        ("allocate", CFUNCTYPE(c_void_p, c_size_t)),
        ("release", CFUNCTYPE(None, c_void_p)),
        ("synchronize", CFUNCTYPE(None, c_void_p)),
        ("make_coarse", CFUNCTYPE(c_int, c_void_p, c_size_t)),
        ("multiprocessors", c_int),
    )


class EmulatedLibrary(Library):
    """A GPU project's own host code and kernels, with the emulator in place of the runtime."""

    def __init__(self, project, backend):
        self._texts = {
            name: text
            for text in (path.read_text() for path in (project / "kernels").iterdir())
            for name in re.findall(r"(\w+)_address\(", text)
        }
        super().__init__(self._build(project, backend.target.platform), backend)
        self.launches, self.waits, self.memory, self._allowed = [], [], {}, {}
        self.runs_kernels, self.launch_error, self.has_memory = True, 0, True
        self.coarse, self.advice_error = {}, 0
        mark = c_uint64.in_dll(self.binary, "smm_mark")  # The one `__device__` variable.
        self._mark = backend.adopt(np.frombuffer(mark, np.uint64))
        self.hooks = _Hooks.in_dll(self.binary, "hooks")
        self.hooks.multiprocessors = backend.multiprocessors
        hooks = self._launch, self._allowed.__setitem__, self._allocate, self._release
        hooks += self.waits.append, self._make_coarse
        for (name, kind), hook in zip(_Hooks._fields_, hooks, strict=False):
            setattr(self.hooks, name, kind(hook))

    def _build(self, project, platform):
        """Compile the host code. The address of a kernel is that of its name."""
        header = f"#define API(name) {platform}##name\n"
        header += Path(__file__).with_name("emulated_runtime.h").read_text()
        (project / "hip").mkdir()
        for name in ("cuda_runtime.h", "hip/hip_runtime.h"):
            (project / name).write_text(header)
        names = (f'const void *{name}_address(void) {{ return "{name}"; }}' for name in self._texts)
        (project / "names.c").write_text("\n".join(names))
        run(
            *("gcc", "-shared", "-fPIC", "-Wall", "-Werror", "-DSMM_DBCSR_OPENMP=1"),
            *(f"-I{project}", f"-I{project}/include", "-o", project / "emulated.so"),
            *("-x", "c++", *project.glob("src/gpu.*")),
            *("-x", "c", *project.glob("src/*.c"), project / "names.c", "-lstdc++"),
        )
        return project / "emulated.so"

    def _launch(self, name, blocks, threads, shared_bytes, pointers, stream):
        if self.launch_error:
            return self.launch_error
        allowed, name = self._allowed.get(name, 0), name.decode()
        declared = declared_in(self._texts[name], name)
        kinds = [kind for _, kind in declared.fields.values()]
        values = [ctypes.string_at(pointers[i], kind.size) for i, kind in enumerate(kinds)]
        arguments = [
            np.frombuffer(value, kind.dtype if isinstance(kind, Number) else np.uintp).item()
            for value, kind in zip(values, kinds, strict=True)
        ]
        geometry = blocks, threads, shared_bytes
        self.launches.append(Launch(name, stream, geometry, arguments))
        try:
            assert shared_bytes <= max(allowed, 48 * 1024), f"{name} may not have {shared_bytes}"
            if self.runs_kernels:
                source = Source(name, self._texts[name], declared, threads, allowed)
                module = self.backend.load_module(self.backend.compiler.build(source.text))
                function, warp = (
                    self.backend.find_function(module, source),
                    self.backend.target.warp,
                )
                run_kernel(name, function, values, *geometry, warp, self.backend.seed)
        except Exception as fault:  # It cannot pass through C.
            print(fault)
            return 1
        return 0

    def _allocate(self, nbytes):
        if not self.has_memory or nbytes > 2**40:
            return None
        array = self.backend.empty((nbytes,), np.uint8)
        self.memory[array.pointer] = array
        return array.pointer

    def _make_coarse(self, pointer, nbytes):
        self.coarse[pointer] = nbytes
        return self.advice_error

    def _release(self, pointer):
        self.memory.pop(pointer, None)
