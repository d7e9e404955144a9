"""Every test runs apart from the user's cache, tuning tables and settings."""

import contextlib
import importlib
import logging
import os
import shlex
import shutil
from types import SimpleNamespace

import pytest
from emulator import EmulatedDevice
from emulator.compiler import HostCompiler
from emulator.cuda_driver import Driver
from emulator.hip_runtime import StandIn

import smm
from smm._devices import registry
from smm._sparse import flat
from smm._spgemm import cost, product, recent
from smm._spgemm.tiled import product as tiled
from smm._spgemm.tiled.kernel import tile_config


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


@pytest.fixture(autouse=True)
def _whole_products():
    """A test that repeats a product under other settings must get its symbolic phase again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recent, "MOST_SIZE", 0)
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
def _driver(_emulator, tmp_path_factory):
    pytest.importorskip("cuda.bindings.driver")
    if registry._driver():  # Its answer is kept, so other tests go on without a driver.
        pytest.skip("a process has only one CUDA driver, and here that is the real one")
    driver = Driver()
    driver.install(tmp_path_factory.mktemp("cuda"))
    return driver


@pytest.fixture
def driver(_driver, monkeypatch):
    """The stand-in for NVIDIA's driver, behind the real CUDA back end, with its GPUs new."""
    from smm._devices.cuda import device, pycuda_route

    monkeypatch.setattr(registry, "_cuda", lambda: device)
    monkeypatch.setattr(registry, "_has_amd_driver", lambda: False)
    monkeypatch.setattr(registry, "_opened", {"cpu": registry.named_device("cpu")})
    monkeypatch.setattr(pycuda_route, "driver", None)
    monkeypatch.setattr(device, "cuda_compiler", lambda *_: HostCompiler())
    _driver.reserved.clear()
    _driver.launched.clear()
    yield _driver
    smm.synchronize()
    faults, _driver.faults = _driver.faults, []
    assert not faults
    assert not _driver.thread.contexts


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
def emulate(monkeypatch):
    """Emulates an architecture as cuda:0. Returns that, and the sources that it will load."""

    def start(arch):
        backend, sources = EmulatedDevice(arch, seed=1), set()
        load, backend.name = backend.load, "cuda:0"
        backend.load = lambda source: sources.add(source.text) or load(source)
        monkeypatch.setitem(registry._opened, "cuda:0", backend)
        return backend, sources

    return start


@pytest.fixture
def cpu():
    return registry.named_device("cpu")


_CARDS = pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("hip", marks=pytest.mark.hip)


@pytest.fixture(params=["cpu", "emulated", *_CARDS])
def backend(request):
    """Each back end. The public functions work on arrays from its `upload`."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[False, True], ids=["usual", "short"])
def pieces(request, monkeypatch):
    """With short pieces, small matrices have blocks in many parts, and trees of many levels."""
    if request.param:
        for name, value in ("PIECE", 24), ("_FAN", 3):
            monkeypatch.setattr(flat, name, value)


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


@pytest.fixture
def in_tiles(monkeypatch):
    """Has the cost model always favour tiles, and collects what they return.

    An odd number of inner blocks gets the shallow kernel, and an even number the deep one.
    """
    results, call = [], tiled.TiledProduct.__call__

    def by_parity(target, dtype, inner):
        pretended = SimpleNamespace(distinct=inner.distinct, mean_size=1 if len(inner) % 2 else 99)
        return tile_config(target, dtype, pretended)

    def watched(*arguments):
        results.append(call(*arguments))
        return results[-1]

    monkeypatch.setattr(product, "tile_config", by_parity)
    for verdict in ("is_large", "tiles_may_pay", "tiles_pay", "filtered_tiles_pay"):
        monkeypatch.setattr(cost, verdict, lambda *arguments: True)
    monkeypatch.setattr(tiled.TiledProduct, "__call__", watched)
    return results


METHODS = [
    ("cpu", "rowwise"),
    ("cpu", "blockwise"),
    *(("emulated", each) for each in ("blockwise", "tiled", "sorted")),
    *(pytest.param(("cuda", x), marks=pytest.mark.gpu) for x in ("blockwise", "tiled", "sorted")),
]


@pytest.fixture(params=METHODS, ids="-".join)
def home(request, monkeypatch, caplog):
    """A device on which all products take one method."""
    name, method = request.param
    device = request.getfixturevalue(name)
    if method == "tiled":
        request.getfixturevalue("in_tiles")
    monkeypatch.setattr(cost, "are_tiny", lambda *_: method == "rowwise")
    monkeypatch.setattr(cost, "sorting_pays", lambda *_: method == "sorted")
    caplog.set_level(logging.DEBUG, "smm")
    yield device
    assert any(each.message.startswith(method) for each in caplog.get_records("call"))
