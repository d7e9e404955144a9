"""Every test runs apart from the user's cache, tuning tables and settings."""

import importlib
import os
import shlex
import shutil
from types import SimpleNamespace

import pytest
from emulator import EmulatedBackend

import smm
from smm._backends import devices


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
        return devices.named_backend("cuda")
    except smm.DeviceError as error:
        if os.environ.get("SMM_TEST_GPU"):
            raise
        pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(scope="session")
def _emulator():
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    return EmulatedBackend()


@pytest.fixture
def emulated(_emulator, monkeypatch):
    """The emulator, standing in for cuda:0 behind the public functions."""
    monkeypatch.setitem(devices._opened, "cuda:0", _emulator)
    monkeypatch.setattr(devices, "_cuda", lambda: SimpleNamespace(ordinal_of=lambda operand: 0))
    return _emulator


@pytest.fixture
def cpu():
    return devices.named_backend("cpu")


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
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
