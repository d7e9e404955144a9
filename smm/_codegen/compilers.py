"""The compilers that are programs, and which compiler serves a target."""

import functools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from smm._codegen.building import Compiler
from smm._codegen.rtc import Hiprtc, Nvrtc, jump_table_flags
from smm._codegen.targets import DEFAULT_ARCHS, PLATFORMS, Target, cpu_target, gpu_target
from smm._core.errors import CompileError, SmmValueError
from smm._core.files import scratch_folder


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
        found = re.search(r"\bV(([0-9]+)\.([0-9]+)[0-9.]*)", about)
        self.release = (int(found[2]), int(found[3])) if found else (0, 0)
        self.version, self._program = f"nvcc {found[1] if found else 'of unknown release'}", command
        self._command = [*command, "-cubin", f"-arch={arch}", "-std=c++14"]
        self._command += jump_table_flags(self.release)
        extra_flags = (os.environ.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND"))
        self.identity = (about, *self._command[1:], *extra_flags)

    def compile(self, source: str) -> bytes:
        return compile_file(self._command, source, "kernel.cu", self._REMEDY)

    def capabilities(self) -> list[int]:
        listed = _ask((*self._program, "--list-gpu-code"), self._REMEDY)
        return list(map(int, re.findall("sm_([0-9]+)", listed)))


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
    return cuda_compiler(target) if target.platform == "cuda" else Hiprtc(target.arch)


def cuda_compiler(target: Target, driver: int | None = None) -> Compiler:
    """Return NVRTC or else nvcc: the first that suits a card, and its driver's major release."""
    causes = []
    for kind in (Nvcc,) if os.environ.get("SMM_NVCC", "").strip() else (Nvrtc, Nvcc):
        try:
            compiler = kind(target.arch)
            if (known := compiler.capabilities()) and target.capability not in known:
                age = "an older" if target.capability < min(known) else "a newer"
                raise CompileError(
                    f"{compiler.version} does not know {target.arch}; install {age} CUDA, through "
                    "smm's extra cu12 or cu13"
                )
            if driver and compiler.release[0] > driver:
                raise CompileError(
                    f"the driver supports CUDA {driver}, so it is older than {compiler.version}; "
                    f"upgrade it, or install smm's extra cu{driver} in place of that compiler"
                )
            return compiler
        except CompileError as error:
            causes.append(str(error))
    raise CompileError(". Also, ".join(causes))


def compile_file(command: Sequence[str], source: str, name: str, remedy: str) -> bytes:
    """Run a compiler's command on the source in a temporary folder, and return its output."""
    try:
        with scratch_folder() as folder:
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
