"""smm-generate --bindings: the project builds, and its functions agree with NumPy."""

import ctypes
import dataclasses
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from bindings import (
    BAD_ARGUMENT,
    BAD_HANDLE,
    DEVICE_ERROR,
    Bindings,
    Failure,
    Handle,
    compile_bindings,
)
from cases import assert_close
from libraries import build, run
from matrices import FEW, blocky
from spectra import chain, dense_density, of_levels

from smm._bindings import environment, handles, project
from smm._commands import generate
from smm._core.checks import DTYPES
from smm._core.libraries import look_at
from smm._devices.registry import named_device

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("bindings_programs")
COLUMNS = [3, 1, 40]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The build folder. The project is installed beside it, in `prefix`."""
    run("gfortran", "--version")
    folder = tmp_path_factory.mktemp("bindings") / "my smm"
    with pytest.raises(SystemExit) as ending:
        generate.main(["--bindings", str(folder)])
    assert ending.value.code == 0
    strict = "-Wall -Wextra -Werror"
    fortran = f"-DCMAKE_Fortran_FLAGS={strict} -std=f2018 -fcheck=bounds,pointer,recursion"
    build(folder, f"-DCMAKE_C_FLAGS={strict} -Wpedantic", fortran, "-DCMAKE_BUILD_TYPE=Debug")
    run("cmake", "--install", folder / "build", "--prefix", folder / "prefix")
    return folder / "build"


@pytest.fixture
def c(built, backend):
    return Bindings(built / "libsmm_matrices.so", backend)


@pytest.fixture
def on_cpu(built, cpu):
    return Bindings(built / "libsmm_matrices.so", cpu)


def start(*command, **settings):
    """Run a program with nothing in its environment that leads to Python or to smm."""
    kept = {name: os.environ[name] for name in ("SMM_CACHE_DIR", "SMM_TUNING_DIR")}
    kept |= {"PATH": Path(shutil.which("gcc")).parent, "SMM_DEVICE": "cpu", **settings}
    return subprocess.run(command, env=kept, cwd="/", capture_output=True, text=True, timeout=240)


def output_of(*command, **settings):
    done = start(*command, **settings)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def failure_of(function, **arguments):
    with pytest.raises(Failure) as caught:
        function(**arguments)
    return caught.value.args


def compile_program(built, compiler, source, program, *options):
    include, library = f"-I{built.parent}/include", built / "libsmm_matrices.so"
    run(compiler, include, source, *options, library, f"-Wl,-rpath,{built}", "-lm", "-o", program)
    return program


@pytest.mark.parametrize("language", ["c", "fortran"])
def test_an_example_runs_whatever_pythons_variables_say(built, language):
    output = output_of(built / f"example_{language}", PYTHONHOME="/", PYTHONPATH="/nowhere")
    assert output.startswith("rank 0 of 1: 0 wrong elements")


@pytest.mark.parametrize(("language", "suffix"), [("c", "c"), ("fortran", "f90")])
def test_the_manuals_first_program_prints_what_it_says(built, tmp_path, language, suffix):
    page = (Path(__file__).parents[1] / "docs" / "bindings.md").read_text()
    text = re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1]
    (source := tmp_path / f"first.{suffix}").write_text(text)
    module = f"-I{built}/modules", built / "libsmm_matrices_fortran.a"
    output = output_of(compile_program(built, "gfortran", source, tmp_path / "first", *module))
    assert output.split() == re.search(r"[!*] ([0-9][0-9 ]+)", text)[1].split()


def test_ranks_share_a_matrix_and_fail_together(built, tmp_path):
    pytest.importorskip("mpi4py")
    mpicc, mpiexec = (Path(sys.executable).with_name(name) for name in ("mpicc", "mpiexec"))
    if not mpicc.exists():
        pytest.skip("needs the package mpich")
    program = compile_program(built, mpicc, PROGRAMS / "ranks.c", tmp_path / "ranks")
    lines = output_of(mpiexec, "-n", "2", program, MPIR_CVAR_ENABLE_HEAVY_YIELD="1").splitlines()
    assert sum("MPI is not running" in line for line in lines) == 2
    assert sum("on rank 1: indices[0] is 2" in line for line in lines) == 1
    assert sum("comm is MPI_COMM_NULL" in line for line in lines) == 2
    assert sum("owners[0] is 1; it must be from 0 to 0" in line for line in lines) == 2
    assert sum(line.startswith("-102 smm_matrix_from_blocks") for line in lines) == 10
    assert lines.count("smm_matrix_add: b has no comm; pass a matrix with comm") == 2
    assert lines.count("0 trace 25, 2 ranks, owners 1 0, 1 block, same handler") == 2


def test_a_fortran_project_with_traps_and_threads_finds_the_installed_bindings(built, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(user Fortran)
        find_package(smm_matrices REQUIRED)
        add_executable(user "{PROGRAMS}/user.f90")
        target_link_libraries(user smm::matrices_fortran)
    """)
    flags = "-DCMAKE_Fortran_FLAGS=-fopenmp -ffpe-trap=invalid,zero,overflow,underflow"
    program = build(tmp_path, f"-DCMAKE_PREFIX_PATH={built.parent}/prefix", flags) / "user"
    assert output_of(program) == "all is well\n"


def test_a_host_keeps_its_signals_and_its_memory_over_100_000_calls(built, tmp_path):
    program = compile_program(
        built, "g++", PROGRAMS / "host.cpp", tmp_path / "host", "-Wpedantic", "-Werror"
    )
    found = dict(line.split(": ") for line in output_of(program, LC_ALL="C.UTF-8").splitlines())
    assert (found["changed handlers"], found["locale"], found["calls"]) == ("0", "C", "100000")
    assert found["wrong results"] == "0"
    assert int(found["bytes more"]) < 20_000  # Two bytes for each matrix.


def test_a_missing_python_is_a_status_with_its_cause(tmp_path, monkeypatch):
    home, own = tmp_path / 'an "é" ??) \\ $x', environment.this_environment()
    venv.create(home / "venv", symlinks=True)
    links = {"libpython": own.library, "first": own.first_module}
    links |= {"smm": own.search_path[-1], "packages": sysconfig.get_path("purelib")}
    for name, target in links.items():
        (home / name).symlink_to(target)
    (next(home.glob("venv/lib/*/site-packages")) / "loud.pth").write_text("import missing")
    other = dataclasses.replace(
        own, executable=f"{home}/venv/bin/python", library=f"{home}/libpython",
        first_module=f"{home}/first", search_path=[f"{home}/smm", f"{home}/packages"],
    )  # fmt: skip
    monkeypatch.setattr(project, "this_environment", lambda: other)
    linking = compile_bindings(tmp_path / "project")
    (tmp_path / "user.c").write_text("""
        #include <smm_matrices.h>
        #include <stdio.h>
        int main(void) {
            int first = smm_matrix_synchronize(), second = smm_matrix_synchronize();
            printf("%d %d %s", first, second, smm_matrix_message());
        }
    """)
    run("gcc", tmp_path / "user.c", *linking, "-o", tmp_path / "user")
    assert output_of(tmp_path / "user") == "0 0 "
    for gone, cause in [
        ("packages", "Python cannot import smm: ModuleNotFoundError: No module named 'numpy'"),
        ("libpython", f"Python's library does not open: {home}/libpython"),
        ("first", f"{home}/first: No such file"),
        ("venv/bin/python", f"{home}/venv/bin/python: No such file"),
    ]:
        (home / gone).unlink()
        output = output_of(tmp_path / "user")
        assert output.startswith(f"-104 -104 smm cannot start: {cause}")
        assert "smm-generate --bindings" in output


def test_the_command_refuses_what_it_cannot_do(command, tmp_path, monkeypatch):
    assert [command("generate", "--bindings b")[0] for _ in range(2)] == [0, 0]
    assert "pass it alone" in command("generate", "--bindings b --target c")[2]
    assert "holds no library" in command("generate", "5x5x5 --library b")[2]
    assert "holds no bindings" in command("generate", "--bindings .")[2]
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert "python3-dev" in command("generate", "--bindings new")[2]
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("dtype", DTYPES)
def test_blocks_go_in_and_come_out_in_either_convention(c, dtype):
    dense = blocky(FEW, COLUMNS, dtype)
    forms = ["", "column_major", "one_based", "column_major one_based"]
    if not c.backend.is_host:
        forms += ["on_device", "column_major one_based on_device"]
    for form in forms:
        a = c.matrix(dense, FEW, COLUMNS, form)
        for other in {"", form}:
            np.testing.assert_array_equal(c.dense(a, other), dense, strict=True)
        assert (c.described(a).gpu, c.described(a).ranks) == (-c.backend.is_host, 1)
        empty = c.matrix(0 * dense, FEW, COLUMNS, form)
        assert not c.dense(empty, form).any()


def test_a_call_is_done_with_device_memory_when_it_returns(built, driver):
    """The stand-in's streams run only when something waits for them."""
    c, dense = Bindings(built / "libsmm_matrices.so", named_device("cuda:1")), blocky(FEW, FEW)
    arguments = c.csr(dense, FEW, FEW, "on_device") | {"device": 0}
    memory = np.ctypeslib.as_array(
        (ctypes.c_double * arguments["elements"]).from_address(look_at(arguments["data"]).pointer)
    )
    c.backend.synchronize()
    c.from_blocks(a=(a := Handle()), **arguments)
    memory[:] = 0
    c.to_blocks(a=a, **arguments)
    np.testing.assert_array_equal(np.sort(memory), np.sort(dense[dense != 0]))
    assert c.described(a).gpu == 1
    c.free(a=a)


@pytest.mark.parametrize("flags", ["", "column_major"])
def test_a_matrix_is_a_copy_of_the_callers_data(on_cpu, flags):
    arguments = on_cpu.csr(np.ones((2, 2)), [2], None, flags)
    on_cpu.from_blocks(a=(a := Handle()), **arguments)
    arguments["data"][:], arguments["row_sizes"][:], arguments["indices"][:] = 7, 7, 7
    assert (on_cpu.dense(a) == np.ones((2, 2))).all()


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_column_major_complex_data_needs_only_the_alignment_of_its_parts(on_cpu, dtype):
    dense = blocky([23], [24], dtype, seed=1) + 1
    arguments = on_cpu.csr(dense, [23], [24], "column_major")
    data = np.zeros(2 * dense.size + 2, dense.real.dtype)[1:-1].view(dtype)
    data[:], arguments["data"] = arguments["data"], data
    on_cpu.from_blocks(a=(a := Handle()), **arguments)
    on_cpu.to_blocks(a=on_cpu.result("scale", a=a, alpha=2), **arguments)
    np.testing.assert_array_equal(data, 2 * dense.ravel("F"))


def test_each_operation_agrees_with_numpy(on_cpu):
    x, y = (blocky(FEW, FEW, "complex128", seed=seed) for seed in (1, 2))
    a, b = on_cpu.matrix(x, FEW), on_cpu.matrix(y, FEW)
    small = on_cpu.matrix(x + 1e-9 * (x == 0), FEW)
    for name, arguments, expected in [
        ("multiply", {"b": b, "alpha": 2j, "op_a": "c", "op_b": "T"}, 2j * x.conj().T @ y.T),
        ("multiply", {"b": a, "alpha": 1, "op_b": "C", "flags": "hermitian"}, x @ x.conj().T),
        ("multiply", {"b": b, "alpha": 1, "eps": 1e9}, 0 * x),
        ("add", {"b": b, "alpha": 3, "beta": 1 - 1j}, 3 * x + (1 - 1j) * y),
        ("scale", {"alpha": -1j}, -1j * x),
        ("transpose", {}, x.T),
        ("transpose", {"flags": "conjugate"}, x.conj().T),
        ("filter", {"a": small, "eps": 1e-6}, x),
        ("restrict", {"pattern": b}, x * (y != 0)),
        ("copy", {}, x),
        ("identity", {}, np.eye(len(x))),
    ]:
        assert_close(on_cpu.dense(on_cpu.result(name, **{"a": a} | arguments)), expected, len(x))
    assert np.isclose(complex(*on_cpu.numbers("trace", "trace imaginary", a=a)), np.trace(x))
    assert np.isclose(complex(*on_cpu.numbers("dot", "dot imaginary", a=a, b=b)), np.vdot(x, y))
    assert np.isclose(*on_cpu.numbers("norm", "norm", a=a), np.linalg.norm(x))
    centres, radii = x.diagonal().real, abs(x).sum(axis=1) - abs(x.diagonal())
    bounds = min(centres - radii), max(centres + radii)
    assert np.allclose(on_cpu.numbers("gershgorin", "low high", a=a), bounds)


def test_a_result_replaces_its_matrix_and_may_be_an_operand(on_cpu):
    x = blocky(FEW, FEW)
    a = on_cpu.matrix(x, FEW)
    twin, copy, held = Handle(a.value), on_cpu.result("copy", a=a), len(handles._matrices)
    on_cpu.multiply(a=a, b=a, c=a, alpha=2, beta=3, flags="keep_pattern")
    assert_close(on_cpu.dense(twin), (2 * x @ x + 3 * x) * (x != 0), len(x))
    assert (on_cpu.dense(copy) == x).all()
    assert len(handles._matrices) == held


def test_each_solver_agrees_with_scipy(on_cpu):
    dense_h, dense_s, sizes = chain(6, 1)
    h, s = (on_cpu.matrix(each, list(sizes)) for each in (dense_h, dense_s))
    form = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_void_p)
    given = {"f": form(lambda x, context: np.exp(context * x)), "context": 2}
    for name, a, dense, f in [
        ("inverse", s, dense_s, np.reciprocal),
        ("sqrt", s, dense_s, np.sqrt),
        ("sign", h, dense_h, np.sign),
        ("function", h, dense_h, lambda x: np.exp(2 * x)),
        ("inverse_sqrt", s, dense_s, lambda x: x**-0.5),
    ]:
        root = on_cpu.result(name, a=a, eps=1e-11, **given)
        assert np.allclose(on_cpu.dense(root), of_levels(f, dense))
    for options in {}, {"inverse_sqrt": root, "temperature": 0.2}:
        energy, level = on_cpu.numbers(
            "density", "band_energy chemical_potential", h=h, s=s, density=(p := Handle()),
            n_occupied=6, eps=1e-11, iterations=(iterations := ctypes.c_int()), **options,
        )  # fmt: skip
        expected, (low, high) = dense_density(dense_h, dense_s, 6, options.get("temperature", 0))
        assert np.allclose(on_cpu.dense(p), expected)
        assert np.isclose(energy, 2 * np.vdot(expected, dense_h))
        assert low - 1e-6 < level < high + 1e-6
        assert iterations.value > 0
    status, message = failure_of(on_cpu.inverse, a=h, c=Handle(), eps=1e-9)
    assert (status, "not positive definite" in message) == (BAD_ARGUMENT, True)


def test_a_stale_handle_is_refused_everywhere_and_never_names_another_matrix(on_cpu):
    a = on_cpu.matrix(np.eye(2), [2])
    stale = Handle(a.value)
    on_cpu.free(a=a)
    on_cpu.free(a=a)
    b = on_cpu.matrix(np.eye(2), [2])
    for function, arguments, words in [
        (on_cpu.add, {"a": b, "b": stale, "c": a}, "add: b is stale"),
        (on_cpu.add, {"a": b, "b": b, "c": stale}, "add: c is stale"),
        (on_cpu.add, {"a": Handle(1), "b": b, "c": a}, "add: a is stale"),
        (on_cpu.free, {"a": stale}, "free: a is stale"),
        (on_cpu.info, {"a": a}, "info: a is empty"),
        (on_cpu.multiply, {"a": b, "b": b, "c": a, "beta": 1}, "multiply: c is empty"),
        (on_cpu.density, {"h": b, "density": b, "s": a}, "density: s is empty"),
    ]:
        status, message = failure_of(function, **arguments)
        assert (status, message.startswith(f"smm_matrix_{words}")) == (BAD_HANDLE, True), message
    assert a.value == 0


@pytest.mark.parametrize(
    ("flags", "changes", "words"),
    [
        ("", {"indices": [1, 0, 2]}, "indices[2] is 2; it must be from 0 to 1"),
        ("", {"indices": [1, -(2**31), 1]}, "indices[1] is -2147483648"),
        ("one_based", {"indices": [2, 0, 2]}, "indices(2) is 0; it must be from 1 to 2"),
        ("one_based", {"indices": [2, 2, 2]}, "names the block (1, 2) twice"),
        ("one_based", {"indptr": [0, 2, 3]}, "goes from 0 to 3; for the 3 blocks of indices"),
        ("", {"indptr": [0, 4, 3]}, "never fall"),
        ("one_based", {"col_sizes": [1, 0]}, "col_sizes(2) is 0"),
        ("", {"elements": 2}, "data has 2 elements, but the blocks have 3"),
        ("", {"blocks": -1}, "indices has -1 values"),
        ("", {"indptr": 0}, "indptr is null"),
        ("", {"data": 12}, "data is null or misaligned"),
        ("", {"type": 4}, "type is 4"),
        ("", {"owners": [0, 0]}, "owners is given without comm"),
        ("", {"a": 0}, "a is null"),
        ("", {"device": np.frombuffer(b"gpu\xff\0", np.uint8)}, "device is 'gpu"),
        ("keep_pattern", {}, "flags is 8; pass 0, or any of SMM_MATRIX_COLUMN_MAJOR |"),
    ],
)
def test_bad_blocks_are_refused_in_the_callers_terms(on_cpu, flags, changes, words):
    a = on_cpu.matrix(np.eye(2), [2])
    arguments = on_cpu.csr(np.triu(np.ones((2, 2))), [1, 1], None, flags) | {"a": a}
    arguments |= {key: np.int32(x) if isinstance(x, list) else x for key, x in changes.items()}
    status, message = failure_of(on_cpu.from_blocks, **arguments)
    assert (status, words in message) == (BAD_ARGUMENT, True), message
    assert (on_cpu.dense(a) == np.eye(2)).all()


def test_a_complex_trace_or_dot_is_never_cut_to_its_real_part(on_cpu):
    real, z = on_cpu.matrix(np.eye(2), [2]), on_cpu.matrix(np.eye(2, dtype="complex64"), [2])
    for name in "trace", "dot":
        assert on_cpu.numbers(name, f"{name} imaginary", a=real, b=real) == [2, 0]
        assert on_cpu.numbers(name, name, a=real, b=real) == [2]
        total = ctypes.c_double(7)
        status, message = failure_of(getattr(on_cpu, name), a=z, b=z, **{name: total})
        assert (status, "pass imaginary" in message, total.value) == (BAD_ARGUMENT, True, 7)


def test_refusals_name_the_callers_arguments_and_speak_no_python(on_cpu):
    one, upper = (on_cpu.matrix(x, [1, 2]) for x in (np.eye(3), np.triu(np.ones((3, 3)))))
    single, other = on_cpu.matrix(np.eye(3, dtype="f"), [1, 2]), on_cpu.matrix(np.eye(3), [2, 1])
    usual = {"a": one, "b": one, "h": one, "c": Handle(), "density": Handle(), "eps": 1e-6}
    for name, changes, words in [
        ("inverse", {"a": upper}, ("inverse: a is not Hermitian", "pass (a + a^H) / 2")),
        ("density", {"h": upper}, ("density: h is not Hermitian",)),
        ("density", {"s": single}, ("s has type float32, but h has float64; use one type",)),
        ("density", {"s": one, "inverse_sqrt": upper}, ("inverse_sqrt^H s inverse_sqrt is",)),
        ("restrict", {"pattern": other}, ("pattern's row_sizes", "size 0, counted from 0, is")),
        ("multiply", {"c": single, "beta": 1}, ("a has type float64, but c has float32",)),
        ("multiply", {"c": upper, "flags": "hermitian keep_pattern"}, ("c + c^H", "hermitian out")),
        ("multiply", {"alpha": 2j}, ("alpha is (0, 2),",)),
        ("multiply", {"alpha": 1e-9 - 2e-7j}, ("alpha is (1e-09, -2e-07),",)),
        ("multiply", {"op_a": "A"}, ("op_a is 'A'",)),
    ]:
        status, message = failure_of(getattr(on_cpu, name), **usual | changes)
        assert (status, all(each in message for each in words)) == (BAD_ARGUMENT, True), message


@pytest.mark.parametrize("launcher_binds", [False, True])
def test_a_call_has_all_of_openmps_cores_and_gives_the_binding_back(
    built, tmp_path, launcher_binds
):
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two cores")
    given = cores[1:2] if launcher_binds else cores[:2]
    program = compile_program(built, "gcc", PROGRAMS / "bound.c", tmp_path / "bound", "-fopenmp")
    command = shutil.which("taskset"), "-c", ",".join(map(str, given)), program
    output = output_of(*command, OMP_PROC_BIND="true", OMP_PLACES="threads")
    assert output == f"status 0; cores before 1, during {len(given)}, after 1\n"


def test_a_missing_device_has_its_own_status(on_cpu):
    arguments = on_cpu.csr(np.eye(2), [2]) | {"device": np.frombuffer(b"cuda:999\0", np.uint8)}
    assert failure_of(on_cpu.from_blocks, a=Handle(), **arguments)[0] == DEVICE_ERROR


@pytest.mark.parametrize(
    "changes", [{"block_rows": 1}, {"blocks": 1}, {"elements": 1}, {"type": 1}]
)
@pytest.mark.parametrize("flags", ["", "column_major"])
def test_arrays_that_cannot_take_a_matrix_stay_as_they_were(on_cpu, changes, flags):
    a = on_cpu.matrix(np.eye(2), [1, 1])
    room = on_cpu.csr(np.full((2, 2), 7.0), [1, 1], None, flags)
    assert failure_of(on_cpu.to_blocks, a=a, **room | changes)[0] == BAD_ARGUMENT
    assert (*room["indptr"], *room["indices"], *room["data"]) == (0, 2, 4, 1, 0, 1, 0, 7, 7, 7, 7)
    on_cpu.to_blocks(a=a, **room)
    assert (*room["indptr"], *room["indices"], *room["data"]) == (0, 1, 2, 0, 1, 1, 0, 1, 1, 7, 7)
