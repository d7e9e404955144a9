"""Every test runs apart from the user's cache, tuning tables and settings."""

import contextlib
import importlib
import os
import shlex
import shutil
from types import SimpleNamespace

import pytest
from emulator import EmulatedDevice
from emulator.compiler import HostCompiler
from emulator.hip_runtime import StandIn

import smm
from smm._devices import registry


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent  # The workers share one compile cache.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMM_CACHE_DIR", str(root / "cache"))
        patch.setenv("SMM_TUNING_DIR", str(root / "no-tables"))
        patch.delenv("SMM_DEVICE", raising=False)
        patch.delenv("SMM_NUM_THREADS", raising=False)
        yield


@pytest.fixture(scope="session")
def cuda():
    """The real GPU. `$SMM_TEST_GPU` turns its absence from a skip into a failure."""
    try:
        return registry.named_device("cuda")
    except smm.DeviceError as error:
        if os.environ.get("SMM_TEST_GPU"):
            raise
        pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(scope="session")
def hip(pytestconfig):
    """A real AMD GPU. Under `-m hip`, its absence is a failure."""
    with contextlib.suppress(ImportError):
        if registry._has_amd_driver():
            importlib.import_module("torch")  # First, so that smm shares its HIP runtime.
    try:
        return registry.named_device("hip")
    except smm.DeviceError as error:
        if pytestconfig.option.markexpr == "hip":
            pytestconfig.option.maxfail = 1  # Every other test would say the same.
            raise
        pytest.skip(f"needs an AMD GPU: {error}")


@pytest.fixture(scope="session")
def _stand_in(_emulator, tmp_path_factory):
    bindings = pytest.importorskip("hip")
    if registry._has_amd_driver():
        pytest.skip("a process has only one HIP runtime, and here that is the real one")
    stand_in, prefix = StandIn(), tmp_path_factory.mktemp("rocm")
    (prefix / "lib").mkdir()
    stand_in.install(prefix / "lib")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCM_PATH", str(prefix))  # hip-python looks for a library at its first call.
        bindings.hip.hipGetDeviceCount()
        bindings.hipblas.hipblasCreate()
    return stand_in, {}


@pytest.fixture
def stand_in(_stand_in, monkeypatch):
    """The stand-in for AMD's runtime, behind the real HIP back end."""
    stand_in, opened = _stand_in
    monkeypatch.setattr(registry, "_has_amd_driver", lambda: True)
    monkeypatch.setattr(registry, "_opened", opened)
    monkeypatch.setattr("smm._devices.hip.device.HipDevice.compiler", HostCompiler())
    yield stand_in
    smm.synchronize()
    faults, stand_in.faults = stand_in.faults, []
    assert not faults


@pytest.fixture(scope="session")
def _emulator():
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    return EmulatedDevice()


@pytest.fixture
def emulated(_emulator, monkeypatch):
    """The emulator, standing in for cuda:0 behind the public functions."""
    monkeypatch.setitem(registry._opened, "cuda:0", _emulator)
    monkeypatch.setattr(registry, "_cuda", lambda: SimpleNamespace(ordinal_of=lambda operand: 0))
    monkeypatch.setattr(registry, "_has_amd_driver", lambda: False)
    return _emulator


@pytest.fixture
def cpu():
    return registry.named_device("cpu")


_CARDS = pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("hip", marks=pytest.mark.hip)


@pytest.fixture(params=["cpu", "emulated", *_CARDS])
def backend(request):
    """Each back end. The public functions work on arrays from its `upload`."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """An empty folder for the user's tuning tables."""
    monkeypatch.setenv("SMM_TUNING_DIR", str(tmp_path / "tables"))
    return tmp_path / "tables"


@pytest.fixture
def command(tmp_path, tables, monkeypatch, capsys):
    """Runs a command in an empty folder; returns its status, its lines and its standard error."""
    monkeypatch.chdir(tmp_path)

    def run(name, arguments):
        with pytest.raises(SystemExit) as ending:
            importlib.import_module(f"smm._commands.{name}").main(shlex.split(arguments))
        output, complaints = capsys.readouterr()
        return ending.value.code, output.splitlines(), complaints

    return run
