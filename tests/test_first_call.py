"""What a first call compiles, what it tells of that, and `python -m smm`."""

import logging
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from emulator import EmulatedDevice
from matrices import assert_equals, matrix
from programs import run

import smm
from smm._codegen import building, rtc
from smm._codegen.compilers import CCompiler, compiler_for
from smm._codegen.targets import gpu_target
from smm._core.checks import DTYPES
from smm._devices import registry
from smm._devices.cpu import CpuDevice


def test_sixteen_threads_share_one_compilation(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SMM_CACHE_DIR", str(tmp_path))
    source, together = smm.render(3, 2, 5, target="c"), threading.Barrier(16)

    def build(_):
        together.wait()
        return CCompiler().build(source)

    with caplog.at_level(logging.INFO, "smm"), ThreadPoolExecutor(16) as threads:
        assert len(set(threads.map(build, range(16)))) == 1
    started, ended = caplog.messages
    assert re.fullmatch(r"compiling smm_\w+3x2x5\w+ with .+", started)
    assert re.fullmatch(r"compiled smm_\w+ in [0-9.]+ s", ended)


def test_a_failure_in_the_background_is_reported_to_the_caller():
    compiler = CCompiler()
    compiler.start_building(["not C"])
    with pytest.raises(smm.CompileError, match="not C"):
        compiler.build("not C")


@pytest.mark.parametrize("eps", [0, 0.5])
@pytest.mark.parametrize("method", ["cpu", "blockwise", "tiled"])
def test_a_product_foresees_just_the_kernels_that_it_uses(
    method, eps, request, monkeypatch, caplog
):
    if method != "cpu":
        request.getfixturevalue("emulated")
    if method == "tiled":
        request.getfixturevalue("in_tiles")
    device = CpuDevice() if method == "cpu" else EmulatedDevice()
    monkeypatch.setitem(registry._opened, device.name, device)
    dense = np.kron([[1, 1], [1, -1]], np.ones((2, 2)))  # Two blocks of its square cancel.
    A = smm.BlockMatrix.from_dense(dense, [2, 2], device=device.name)
    foreseen, used, load = set(), set(), device.load
    monkeypatch.setattr(device, "compile_ahead", lambda x: foreseen.update(() if foreseen else x))
    monkeypatch.setattr(device, "load", lambda source: used.add(source) or load(source))
    with caplog.at_level(logging.DEBUG, "smm"):
        smm.matmul(A, A, eps=eps)
    assert foreseen == {each for each in used if "order_rows" not in each.name}
    assert f"{method.replace('cpu', 'rowwise')} product on {device.name}" in caplog.text


@pytest.mark.usefixtures("emulated", "in_tiles")
def test_tiles_that_mirror_foresee_no_copy(monkeypatch):
    device, foreseen, used = EmulatedDevice(), set(), set()
    monkeypatch.setitem(registry._opened, device.name, device)
    A, load = smm.BlockMatrix.from_dense(np.ones((4, 4)), [2, 2], device=device.name), device.load
    monkeypatch.setattr(device, "compile_ahead", lambda x: foreseen.update(() if foreseen else x))
    monkeypatch.setattr(device, "load", lambda source: used.add(source) or load(source))
    smm.matmul(A, A, hermitian=True)
    assert foreseen == {each for each in used if "order_rows" not in each.name}


@pytest.mark.parametrize("dtype", DTYPES[::3])
@pytest.mark.parametrize("sizes", [[1, 9], [7, 37], [17, 70]], ids=str)
def test_a_cpu_kernel_for_few_sizes_has_all_their_patches(cpu, sizes, dtype):
    A, a = matrix(cpu, sizes, sizes, dtype, density=1)
    assert_equals(A @ A, a @ a, len(a))


def test_nvrtc_compiles_unless_nvcc_is_named(monkeypatch):
    pytest.importorskip("nvidia")
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    monkeypatch.delenv("SMM_NVCC", raising=False)
    assert compiler_for(gpu_target("cuda", "sm_90")).version.startswith("nvrtc")
    monkeypatch.setenv("SMM_NVCC", "nvcc")
    assert compiler_for(gpu_target("cuda", "sm_90")).version.startswith("nvcc")


def test_hiprtc_is_found_under_a_versioned_name_and_an_upgrade_gets_a_new_key(
    tmp_path, monkeypatch
):
    (tmp_path / "lib").mkdir()
    library, compiler = tmp_path / "lib" / "libhiprtc.so.7", CCompiler()
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    identities = set()
    for upgrade in ("", "char more[9999] = {1};"):
        library.unlink(missing_ok=True)
        library.write_bytes(compiler.compile(f"int hiprtcVersion() {{ return 0; }} {upgrade}"))
        identities.add(rtc.Hiprtc("gfx90a").identity)
    assert len(identities) == 2


def test_the_report_has_a_remedy_for_what_is_unusable(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    report = subprocess.check_output([sys.executable, "-m", "smm"], text=True)
    for row in (
        rf"smm +{smm.__version__}",
        rf"numpy +{np.__version__}",
        r"cpu +unusable: .*install GCC or Clang",
        r"cuda +(unusable: .+; |a driver for CUDA)",
        r"compile cache +/",
        r"CC +no-such-compiler",
    ):
        assert re.search(rf"^  {row}", report, re.MULTILINE), row


def test_an_interrupt_while_compilers_start_leaves_nothing_to_wait_for(tmp_path, monkeypatch):
    monkeypatch.setenv("SMM_CACHE_DIR", str(tmp_path))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ThreadPoolExecutor, "submit", interrupt)
        CCompiler().start_building(["int x;"])
    assert not building._claims
    assert CCompiler().build("int x;")


def test_the_exit_of_a_forked_child_leaves_a_compilation_alone():
    program = """
        import os, sys, threading
        from smm._core.files import scratch_folder
        def work():
            with scratch_folder() as folder:
                opened.set(), ended.wait(), print(folder.exists())
        opened, ended = threading.Event(), threading.Event()
        threading.Thread(target=work).start(), opened.wait()
        os.waitpid(os.fork() or sys.exit(), 0), ended.set()
    """
    assert run(program, PYTHONWARNINGS="ignore::DeprecationWarning") == "True\n"
