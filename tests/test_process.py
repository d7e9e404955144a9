"""smm lives in other people's processes: threads, forks, shared caches and odd toolchains."""

import shutil

import pytest
from programs import finish, run, start

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def device(request):
    request.getfixturevalue(request.param)
    return request.param


def test_import_opens_nothing_and_writes_nothing(tmp_path):
    program = """
        import sys, threading, smm
        print(sorted({"jinja2", "cuda", "pycuda", "scipy", "click", "rich"} & set(sys.modules)))
        print(threading.active_count(), "libcuda" in open("/proc/self/maps").read())
    """
    folders = dict.fromkeys(("HOME", "SMM_CACHE_DIR", "SMM_TUNING_DIR"), tmp_path)
    assert run(program, prelude="", **folders) == "[]\n1 False\n"
    assert not list(tmp_path.iterdir())


@each_device
def test_eight_threads_on_a_cold_cache(device, tmp_path):
    program = f"""
        from concurrent.futures import ThreadPoolExecutor
        from itertools import permutations
        def work(order):
            for triplet in order:
                check(triplet, device={device!r})
            return len(order)
        orders = list(permutations([(5, 13, 23), (13, 5, 23), (23, 13, 5)])) * 2
        with ThreadPoolExecutor(8) as threads:
            print(sum(threads.map(work, orders[:8])))
    """
    assert run(program, SMM_CACHE_DIR=tmp_path) == "24\n"


@pytest.mark.slow
@each_device
def test_processes_share_a_cache_and_mend_it(device, tmp_path):
    program = f"check((5, 4, 3), device={device!r})"
    for process in [start(program, SMM_CACHE_DIR=tmp_path) for _ in range(16)]:
        finish(process)
    binary, source = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert source.stem == binary.name
    assert "smm_d_5x4x3" in source.read_text()
    size = binary.stat().st_size
    binary.write_bytes(binary.read_bytes()[: size // 2])
    run(program, SMM_CACHE_DIR=tmp_path)
    assert binary.stat().st_size == size
    run(program, SMM_CACHE_DIR=binary / "not-a-folder")


def test_a_forked_child_works_with_threads():
    program = """
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        check((23, 23, 23), runs=(400,) * 4)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        else:
            check((23, 23, 23), runs=(400,) * 4)
            check((3, 2, 1))
            import threading
            os._exit(0 if threading.active_count() > 1 else 1)
    """
    assert run(program, SMM_NUM_THREADS=4) == "0\n"


def test_a_fork_while_another_thread_plans_does_not_hang_the_child():
    program = """
        import os, signal, threading, time, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        blocks, stack = np.ones((3, 2, 2, 2)), np.zeros((10**6, 3), np.int32)
        smm.multiply_stack(*blocks, [(0, 0, 0)])
        def keep_planning():
            while len(statuses) < 30:
                smm.plan_stack(*blocks, stack)
        statuses = []
        threading.Thread(target=keep_planning).start()
        while len(statuses) < 30:
            time.sleep(0.01)
            if not (child := os.fork()):
                signal.alarm(20)
                smm.multiply_stack(*blocks, [(0, 0, 0)])
                os._exit(0)
            statuses.append(os.waitpid(child, 0)[1])
        print(set(statuses))
    """
    assert run(program) == "{0}\n"


def test_an_interrupt_waits_for_the_threads_that_use_the_arrays():
    program = """
        import os, signal, threading, time
        from smm._core.threads import run_on_threads
        signal.signal(signal.SIGINT, signal.default_int_handler)
        started, ended = threading.Event(), []
        def work():
            if threading.current_thread() is threading.main_thread():
                return started.wait()
            started.set()
            for _ in range(2):
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.3)
            ended.append(True)
        try:
            run_on_threads(work, 2)
        except KeyboardInterrupt:
            print(ended)
    """
    assert run(program) == "[True]\n"


def test_running_out_of_host_memory_is_an_smm_error_and_not_the_end():
    program = """
        import resource
        check((5, 4, 3))
        a, b, c = np.ones((1, 192, 64)), np.ones((1, 64, 192)), np.ones((2, 192, 192))
        plan = smm.plan_stack(a, b, c, [(0, 0, 0)] * 8192)  # Its one long run needs scratch memory.
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**25, -1))
        stack = np.broadcast_to(np.zeros(3, np.int8), (2 * 10**7, 3))
        for call in (lambda: smm.multiply_stack(a, b, c, stack), lambda: plan(a, b, c, beta=0)):
            try:
                call()
            except MemoryError as error:
                print(isinstance(error, smm.SmmError), c.min())
        check((5, 4, 3))
    """
    assert run(program) == "True 1.0\n" * 2


@pytest.mark.slow
@each_device
def test_a_hundred_thousand_calls_and_plans_leak_nothing(device):
    program = f"""
        import os
        from cases import get, put
        from smm._devices.registry import named_device
        def footprint():
            smm.synchronize()
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * 4096, len(os.listdir("/proc/self/fd"))
        backend = named_device({device!r})
        a, b, c = (put(backend, np.ones((2, 2, 2))) for _ in "abc")
        stack = np.array([(0, 0, 0), (1, 1, 0), (0, 1, 1)])
        def work(count):
            for _ in range(count):
                smm.plan_stack(a, b, c, stack)(a, b, c)
        work(2_000)
        before = footprint()
        work(98_000)
        after = footprint()
        print(get(backend, c)[1, 0, 0], after[0] - before[0] < 2**21, after[1] - before[1])
    """
    assert run(program) == "200001.0 True 0\n"


def test_without_compilers_import_and_rendering_work_and_the_error_names_the_remedy(tmp_path):
    program = """
        for target in ("cuda", "hip", "c"):
            assert "5x5x5" in smm.render(5, 5, 5, target=target)
        try:
            check((5, 5, 5))
        except smm.CompileError as error:
            print(error)
    """
    assert "'cc' was not found; install GCC" in run(program, PATH=tmp_path, CC="")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_compiler_may_be_a_driver_for_cpp():
    run("check((5, 5, 5))", CC="g++")


def test_a_failed_compilation_is_not_cached(tmp_path):
    compiler, broken = tmp_path / "my cc", tmp_path / "broken"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *kernel.c*) test -e "{broken}" && echo refused >&2 && exit 1;; '
        f'esac\nexec {shutil.which("cc")} "$@"\n'
    )
    compiler.chmod(0o755)
    broken.touch()
    program = f"""
        import os
        try:
            check((5, 5, 5))
        except smm.CompileError as error:
            print(error)
        os.remove({str(broken)!r})
        check((5, 5, 5))
    """
    message = run(program, CC=compiler, SMM_CACHE_DIR=tmp_path / "cache")
    assert "my cc failed with status 1:\nrefused\nSet $CC" in message
