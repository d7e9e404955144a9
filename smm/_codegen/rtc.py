"""The run-time compilers of NVIDIA and AMD: libraries with one interface, which need no GPU."""

import ctypes
import functools
import os
from contextlib import suppress
from ctypes import byref, c_int
from pathlib import Path
from typing import Any

from smm._codegen.building import Compiler
from smm._codegen.targets import SUFFIXES
from smm._core.errors import CompileError
from smm._core.shared_libraries import mapped_library

WHEELS_REMEDY = "install smm with its extra cu13, or cu12 for a driver older than 580"


class _RuntimeCompiler(Compiler):
    _prefix: str
    """Of the library's functions."""
    _output: str
    """What those call a binary."""
    _remedy: str

    def __init__(self, path: Path) -> None:
        self._library, major, minor = ctypes.CDLL(str(path)), c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        self.release = major.value, minor.value
        self.version = f"{self._prefix} {major.value}.{minor.value}"
        # The release is too coarse to show an upgrade in place; hiprtc's is always 9.0.
        status = path.stat()
        self._file = f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"

    def _use_flags(self, *flags: str) -> None:
        self._flags, self.identity = flags, (self.version, self._file, *flags)

    def compile(self, source: str) -> bytes:
        program, name = ctypes.c_void_p(), f"kernel{SUFFIXES[self.platform]}".encode()
        self._call("CreateProgram", byref(program), source.encode(), name, 0, None, None)
        try:
            flags = (ctypes.c_char_p * len(self._flags))(*map(str.encode, self._flags))
            if self._call("CompileProgram", program, len(flags), flags):
                log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise CompileError(f"{self._prefix} failed:\n{log[:4000]}\n{self._remedy}")
            return self._read(program, self._output)
        finally:
            self._call("DestroyProgram", byref(program))

    def _read(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, buffer)
        return buffer.raw

    def _call(self, name: str, *arguments: Any) -> int:
        return int(getattr(self._library, self._prefix + name)(*arguments))


class Nvrtc(_RuntimeCompiler):
    """The library at a path; by default, from a wheel or a toolkit."""

    platform, suffix = "cuda", ".cubin"
    _prefix, _output, _remedy = "nvrtc", "CUBIN", "To use nvcc instead, name it in $SMM_NVCC."

    def __init__(self, arch: str, path: Path | None = None) -> None:
        super().__init__(path or _find_nvrtc())
        flags = [f"-arch={arch}", "-std=c++14", *jump_table_flags(self.release)]
        if self.release >= (12, 9):
            flags.append("--no-cache")  # For a cache of its own, it would start the driver.
        self._use_flags(*flags)

    def capabilities(self) -> list[int]:
        self._call("GetNumSupportedArchs", byref(count := c_int()))
        self._call("GetSupportedArchs", found := (c_int * count.value)())
        return list(found)


class Hiprtc(_RuntimeCompiler):
    platform, suffix = "hip", ".hsaco"
    _prefix, _output, _remedy = "hiprtc", "Code", "Set $ROCM_PATH to ROCm 6 or later."

    def __init__(self, arch: str) -> None:
        super().__init__(_find_hiprtc(os.environ.get("ROCM_PATH", "")))
        self._use_flags(f"--offload-arch={arch}", "-O3", "-munsafe-fp-atomics")


def jump_table_flags(release: tuple[int, int]) -> list[str]:
    """Without this, NVIDIA's compilers turn a switch into a tree of branches."""
    return ["--jump-table-density=0"] * (release >= (12, 4))


@functools.cache
def _find_nvrtc() -> Path:
    try:
        from cuda import pathfinder

        return Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise CompileError(f"NVRTC was not found; {WHEELS_REMEDY}") from error


@functools.cache
def _find_hiprtc(rocm_path: str) -> Path:
    """Look beside a runtime that is in use, in ROCm's wheels, and then in the usual places."""
    folders = [Path(rocm_path, "lib")] if rocm_path else []
    if not rocm_path:
        if runtime := mapped_library("libamdhip64"):
            folders.append(runtime.parent)
        with suppress(ImportError, FileNotFoundError):
            import rocm_sdk

            folders += [path.parent for path in rocm_sdk.find_libraries("hiprtc")]
        folders.append(Path("/opt/rocm/lib"))
    paths = (path for folder in folders for path in sorted(folder.glob("libhiprtc.so*")))
    path = next(paths, folders[0] / "libhiprtc.so" if rocm_path else Path("libhiprtc.so"))
    try:
        ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(
            f"hiprtc cannot be loaded ({error}); install ROCm, or conda-forge's hip-runtime-amd, "
            "and set $ROCM_PATH to its prefix"
        ) from error
    return path if path.parent.name else mapped_library("libhiprtc") or path
