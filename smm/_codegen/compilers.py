"""The compilers behind one interface, with the compile cache in front of them."""

import ctypes
import functools
import math
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from smm._codegen import cache
from smm._codegen.targets import DEFAULT_ARCHS, PLATFORMS, SUFFIXES, Target, cpu_target, gpu_target
from smm._core.errors import CompileError, SmmValueError
from smm._core.integers import ceil_div
from smm._core.threads import core_count


class Compiler(ABC):
    """Turns source text into a binary for one architecture."""

    version: str
    """One line that names the tool and its release."""
    identity: tuple[str, ...]
    """Everything besides the source that decides the binary."""
    platform: str
    suffix: str
    """Of a binary's file."""
    bundle = 1
    """How many sources may share one call, and so one binary."""

    @abstractmethod
    def compile(self, source: str) -> bytes:
        """Compile with no cache, or raise `CompileError`."""

    def build(self, source: str) -> bytes:
        """Return a binary that holds the source's kernel, from the cache if it is there."""
        return cache.load(self._key(source)) or self._compile_and_store([source])

    def build_ahead(self, sources: Sequence[str], deadline: float = math.inf) -> None:
        """Fill the cache on all cores, until a `time.monotonic`. `build` reports any failure."""
        missing = [source for source in dict.fromkeys(sources) if not cache.load(self._key(source))]
        # Whole waves of calls, so that no core idles through the last one.
        calls = min(len(missing), ceil_div(len(missing), self.bundle * core_count()) * core_count())

        def try_bundle(call: int) -> None:
            if time.monotonic() < deadline:
                with suppress(CompileError):
                    self._compile_and_store(missing[call::calls])

        with ThreadPoolExecutor(core_count()) as pool:
            list(pool.map(try_bundle, range(calls)))

    def _compile_and_store(self, sources: Sequence[str]) -> bytes:
        binary = self.compile("\n".join(sources))
        cache.store({self._key(each): each for each in sources}, SUFFIXES[self.platform], binary)
        return binary

    def _key(self, source: str) -> str:
        return cache.make_key(*self.identity, source)


class Nvcc(Compiler):
    """NVIDIA's compiler. Reading its headers takes longer than most kernels, hence the bundles."""

    platform, suffix = "cuda", ".cubin"
    bundle = 8
    _REMEDY = (
        "Use an nvcc that supports this architecture, first on the PATH or named by $SMM_NVCC; "
        "$NVCC_CCBIN chooses its host compiler."
    )

    def __init__(self, arch: str) -> None:
        command = _find_tool("SMM_NVCC", "nvcc", "install the CUDA toolkit")
        about = _ask((*command, "--version"), self._REMEDY)
        release = re.search(r"\bV([0-9.]+)", about)
        self.version = f"nvcc {release[1] if release else 'of unknown release'}"
        self._command = [*command, "-cubin", f"-arch={arch}", "-std=c++14"]
        if release and tuple(map(int, release[1].split(".")[:2])) >= (12, 4):
            self._command.append("--jump-table-density=0")  # Else a switch is a tree of branches.
        extra_flags = (os.environ.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND"))
        self.identity = (about, *self._command[1:], *extra_flags)

    def compile(self, source: str) -> bytes:
        return compile_file(self._command, source, "kernel.cu", self._REMEDY)


class CCompiler(Compiler):
    """The system's C compiler: GCC or Clang, since the kernels use their vector extensions."""

    platform, suffix = "c", ".so"
    _REMEDY = "Set $CC to a GCC or Clang that supports this architecture."

    def __init__(self, arch: Any = "native") -> None:
        if not isinstance(arch, str) or not re.fullmatch(r"[a-z][a-z0-9.+_-]*", arch):
            raise SmmValueError(f"arch is {arch!r}; for c use a value of -march, such as 'native'")
        command = [*_find_tool("CC", "cc", "install GCC or Clang"), f"-march={arch}"]
        # The macros name the compiler's release and what "native" means on this processor.
        macros = _ask((*command, "-dM", "-E", "-x", "c", os.devnull), self._REMEDY)
        self.version = _ask((*command, "--version"), self._REMEDY).partition("\n")[0]
        self.target = cpu_target(arch, macros)
        # $CC may name a C++ driver, such as g++, which would take the kernels for C++.
        self._command = [*command, "-O3", "-ffp-contract=fast", "-fPIC", "-shared", "-x", "c"]
        self.identity = (self.version, *sorted(macros.splitlines()), *self._command[1:])

    def compile(self, source: str) -> bytes:
        return compile_file(self._command, source, "kernel.c", self._REMEDY)


class Hiprtc(Compiler):
    """AMD's run-time compiler, a library that needs no GPU."""

    platform, suffix = "hip", ".hsaco"

    def __init__(self, arch: str) -> None:
        self._library = _load_hiprtc(os.environ.get("ROCM_PATH", ""))
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._library.hiprtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version = f"hiprtc {major.value}.{minor.value}"
        self._flags = [f"--offload-arch={arch}", "-O3", "-munsafe-fp-atomics"]
        self.identity = (self.version, os.path.realpath(self._library._name), *self._flags)

    def compile(self, source: str) -> bytes:
        library, program = self._library, ctypes.c_void_p()
        library.hiprtcCreateProgram(
            ctypes.byref(program), source.encode(), b"kernel.hip", 0, None, None
        )
        try:
            flags = (ctypes.c_char_p * len(self._flags))(*map(str.encode, self._flags))
            if library.hiprtcCompileProgram(program, len(flags), flags):
                log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise CompileError(f"hiprtc failed:\n{log}\nSet $ROCM_PATH to ROCm 6 or later.")
            return self._read(program, "Code")
        finally:
            library.hiprtcDestroyProgram(ctypes.byref(program))

    def _read(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(self._library, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(self._library, f"hiprtcGet{what}")(program, buffer)
        return buffer.raw


def find_target(platform: Any, arch: Any = None) -> Target:
    """Return the target that a user names. For c, the compiler says what the processor has."""
    if not isinstance(platform, str) or platform not in PLATFORMS:
        raise SmmValueError(f"target is {platform!r}; use one of {', '.join(PLATFORMS)}")
    if arch is None:
        arch = DEFAULT_ARCHS[platform]
    if platform != "c":
        return gpu_target(platform, arch)
    try:
        return CCompiler(arch).target
    except CompileError:
        if arch != DEFAULT_ARCHS["c"]:
            raise
        return cpu_target(arch, macros="")  # Rendering needs no compiler: any processor runs this.


def compiler_for(target: Target) -> Compiler:
    """Return the compiler for a target, or raise a `CompileError` that says how to get it."""
    if target.platform == "c":
        return CCompiler(target.arch)
    return Nvcc(target.arch) if target.platform == "cuda" else Hiprtc(target.arch)


def compile_file(command: Sequence[str], source: str, name: str, remedy: str) -> bytes:
    """Run a compiler's command on the source in a temporary folder, and return its output."""
    try:
        with tempfile.TemporaryDirectory(prefix="smm-") as folder:
            path, output = Path(folder, name), Path(folder, "binary")
            path.write_text(source)
            _run([*command, str(path), "-o", str(output)], remedy)
            return output.read_bytes()
    except OSError as error:
        raise CompileError(f"cannot compile: {error}. Set $TMPDIR to a writable folder.") from error


def _find_tool(variable: str, default: str, remedy: str) -> list[str]:
    setting = os.environ.get(variable, "").strip() or default
    try:
        program, *flags = [setting] if shutil.which(setting) else shlex.split(setting)
    except ValueError as error:
        raise CompileError(f"${variable} is {setting!r}: {error}; check its quotes") from None
    if not shutil.which(program):
        raise CompileError(
            f"the compiler {program!r} was not found; {remedy} and put {default} on the PATH, "
            f"or name it in ${variable}"
        )
    return [str(shutil.which(program)), *flags]


def _run(command: Sequence[str], remedy: str) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}. {remedy}") from error
    if done.returncode:
        output = (done.stderr + done.stdout).strip()[:4000]
        raise CompileError(
            f"{command[0]} failed with status {done.returncode}:\n{output}\n{remedy}"
        )
    return done.stdout


_ask = functools.cache(_run)


@functools.cache
def _load_hiprtc(rocm_path: str) -> ctypes.CDLL:
    installed = Path(rocm_path or "/opt/rocm", "lib", "libhiprtc.so")
    try:
        return ctypes.CDLL(str(installed) if rocm_path or installed.exists() else installed.name)
    except OSError as error:
        raise CompileError(
            f"hiprtc cannot be loaded ({error}); install ROCm, or conda-forge's hip-runtime-amd, "
            "and set $ROCM_PATH to its prefix"
        ) from error
