"""What a bug report needs: versions, devices, compilers and folders, and each fault's remedy."""

import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata

import click

from smm._codegen import cache
from smm._codegen.compilers import CCompiler, Nvcc
from smm._codegen.rtc import Hiprtc, Nvrtc
from smm._codegen.targets import DEFAULT_ARCHS
from smm._commands.running import Command
from smm._core.errors import SmmError
from smm._core.files import DATA_ROOT
from smm._core.version import __version__
from smm._devices.registry import default_device, gpu_module, named_device
from smm._stacks.selection.tables import user_directory

_PACKAGES = re.compile(
    r"numpy|scipy|jinja2|pycuda|cuda-(bindings|pathfinder)|nvidia-cuda-nvrtc.*|hip-python|mpi4py"
    r"|torch|jax|cupy.*"
)
_SETTINGS = re.compile(r"SMM_.*|NVCC_.*|CC|ROCM_PATH|CUDA_(HOME|PATH)|(CUDA|HIP)_VISIBLE_DEVICES")

Row = tuple[str, object]


@click.command(cls=Command)
def main() -> int:
    """Print smm's versions, devices, compilers and folders, for a bug report."""
    for section in (_versions, _devices, _compilers, _folders, _settings):
        click.echo(section.__name__[1:].capitalize())
        for name, value in list(section()) or [("none", "")]:
            click.echo(f"  {name:<22} {value}".rstrip())
    return 0


def _versions() -> Iterator[Row]:
    yield "smm", __version__
    yield "Python", platform.python_version()
    yield "system", platform.platform()
    found = {str(x.name).lower().replace("_", "-"): x.version for x in metadata.distributions()}
    yield from sorted(each for each in found.items() if _PACKAGES.fullmatch(each[0]))


def _devices() -> Iterator[Row]:
    yield _described("cpu")
    for kind in ("cuda", "hip"):
        try:
            module = gpu_module(kind)
            count = module.device_count()
        except SmmError as error:
            yield kind, f"unusable: {error}"
            continue
        if kind == "cuda":
            yield kind, module.describe_driver()
        yield from (_described(f"{kind}:{ordinal}") for ordinal in range(count))
    with warnings.catch_warnings(action="ignore"):  # The rows above have the cause.
        yield "default", _or_remedy(lambda: default_device().name)


def _described(name: str) -> Row:
    return name, _or_remedy(lambda: named_device(name).describe().removeprefix(f"{name}, "))


def _compilers() -> Iterator[Row]:
    yield "C", _or_remedy(lambda: CCompiler().version)
    yield "NVRTC", _or_remedy(lambda: Nvrtc(DEFAULT_ARCHS["cuda"]).version)
    yield "nvcc", _or_remedy(lambda: Nvcc(DEFAULT_ARCHS["cuda"]).version)
    yield "hiprtc", _or_remedy(lambda: Hiprtc(DEFAULT_ARCHS["hip"]).version)


def _folders() -> Iterator[Row]:
    yield "package", DATA_ROOT
    for name, folder in ("compile cache", cache.directory()), ("tuning tables", user_directory()):
        nearest = next(filter(os.path.exists, (folder, *folder.absolute().parents)))
        is_writable = nearest.is_dir() and os.access(nearest, os.W_OK)
        yield name, f"{folder}{'' if is_writable else ' (not writable)'}"


def _settings() -> Iterator[Row]:
    yield from sorted(each for each in os.environ.items() if _SETTINGS.fullmatch(each[0]))


def _or_remedy(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except SmmError as error:
        return f"unusable: {error}"
