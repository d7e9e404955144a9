"""What users may rely on. A release may add to these lists, but must not change what they hold."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest

import smm
from smm._commands import (
    generate,
    time_batches,
    time_contractions,
    time_once,
    time_packing,
    time_products,
    time_stacks,
    time_task_batches,
    time_tasks,
    tune,
)
from smm._stacks.problem import make_problem
from smm._stacks.selection.tables import Table, Tuned, add_to_table

ROOT = Path(__file__).parents[1]

MATRIX = """
    shape; dtype; device; row_sizes; col_sizes; nblocks; T; H
    copy(); identity_like(); filter(eps); trace(); norm(); gershgorin()
    real; imag; conj(); astype(dtype); multiply(B); restrict(B); scale(rows=None, cols=None)
    block_diagonal(); save(path); matvec(x); rmatvec(x); block(i, j); block_norms(); blocks()
    to_dense(); to_scipy(); to_blocks(out=None); to(device)
    data; indptr; indices; with_data(data, *, copy=True); diagonal(); max_abs()
    with_blocks(rows, cols, blocks, *, add=False); submatrix(block_rows, block_cols)
    reblock(row_sizes, col_sizes=None)
"""
NAMES = {
    "smm": """
        __version__; dbcsr; distributed; linalg; SmmError; CompileError; DeviceError
        StackPlan; PlanInfo; TaskPlan; BlockMatrix; MatmulPlan; BlockTensor; EinsumPlan
        einsum(subscripts, A, B, *, alpha=1, beta=0, out=None, eps=0, keep_pattern=False, \
            conj_a=False, conj_b=False)
        plan_einsum(subscripts, A, B, *, conj_a=False, conj_b=False, pattern=None)
        multiply_stack(a, b, c, stack, *, alpha=1, beta=1, op_a='N', op_b='N', \
            deterministic=True, check=True, device=None, stream=None)
        plan_stack(a, b, c, stack, *, op_a='N', op_b='N', deterministic=True, device=None, \
            stream=None)
        multiply_tasks(a, b, c, tasks, *, alpha=1, beta=1, op_a='N', op_b='N', coefficients=None, \
            deterministic=True, check=True, device=None, stream=None)
        plan_tasks(a, b, c, tasks, *, op_a='N', op_b='N', coefficients=None, deterministic=True, \
            device=None, stream=None)
        bmm(a, b, *, out=None, alpha=1, beta=0, stream=None)
        pack(matrix, tile, *, transpose_inner=False, transpose_outer=False, stream=None)
        unpack(tiles, shape, *, transpose_inner=False, transpose_outer=False, stream=None)
        render(m, n, k, *, dtype='float64', op_a='N', op_b='N', deterministic=True, \
            target='cuda', arch=None)
        matmul(A, B, *, alpha=1, beta=0, out=None, op_a='N', op_b='N', hermitian=False, \
            eps=0, keep_pattern=False, stream=None)
        plan_matmul(A, B, *, op_a='N', op_b='N', hermitian=False, pattern=None)
        vdot(A, B); synchronize()
        add(A, B, *, alpha=1, beta=1); allclose(A, B, *, rtol=1e-05, atol=1e-08, equal_nan=False)
    """,
    "dbcsr": """
        process(stack, a, b, c, m, n, k, *, check=True, stream=None)
        transpose(offsets, data, m, n, *, check=True, stream=None)
    """,
    "linalg": """
        density_matrix(H, S=None, *, n_occupied, eps, temperature=0, inverse_sqrt=None, \
            callback=None)
        inverse_sqrt(S, *, eps, callback=None); sqrt(S, *, eps, callback=None)
        inverse(S, *, eps, callback=None); sign(A, *, eps, callback=None)
        matrix_function(A, f, *, eps, callback=None)
    """,
    "distributed": "DistributedMatrix; local_device(comm=None)",
    "StackPlan": "info; __call__(a, b, c, *, alpha=1, beta=1, stream=None)",
    "TaskPlan": "__call__(a, b, c, *, alpha=1, beta=1, stream=None)",
    "PlanInfo": "device; source; parameters",
    "MatmulPlan": "__call__(A, B, *, alpha=1, beta=0, out=None, stream=None)",
    "BlockMatrix": f"""{MATRIX}
        from_dense(dense, row_sizes, col_sizes=None, *, eps=0, device=None)
        from_scipy(sparse, row_sizes=None, col_sizes=None, *, device=None)
        from_blocks(row_sizes, col_sizes, indptr, indices, data, *, device=None)
        identity(sizes, *, dtype='float64', device=None)
        load(path, *, device=None)
        from_coo(row_sizes, col_sizes, rows, cols, blocks, *, device=None)
    """,
    "EinsumPlan": "__call__(A, B)",
    "BlockTensor": """
        from_blocks(sizes, coords, data, *, device=None)
        from_dense(dense, sizes, *, eps=0, device=None); load(path, *, device=None); save(path)
        shape; sizes; nblocks; dtype; device; coords; data; with_data(data, *, copy=True)
        to_blocks(); to_dense(); to(device); to_matrix(row_modes); transpose(axes)
        copy(); real; imag; conj(); astype(dtype); norm(); filter(eps)
    """,
    "DistributedMatrix": f"""{MATRIX}
        scatter(matrix, comm=None, *, owners=None, device=None)
        load(path, comm=None, *, owners=None, device=None)
        from_local(part, comm=None, *, owners=None, add=False, device=None)
        identity(sizes, comm=None, *, dtype='float64', device=None)
        gather(*, device=None); local; owners; comm; max_abs()
    """,
}
OWNERS = {
    "smm": (smm, "api"),
    "dbcsr": (smm.dbcsr, "api"),
    "linalg": (smm.linalg, "solvers"),
    "distributed": (smm.distributed, "api"),
    "StackPlan": (smm.StackPlan, "stacks"),
    "TaskPlan": (smm.TaskPlan, "tasks"),
    "PlanInfo": (smm.PlanInfo, "stacks"),
    "MatmulPlan": (smm.MatmulPlan, "block-matrices"),
    "BlockMatrix": (smm.BlockMatrix, "block-matrices"),
    "EinsumPlan": (smm.EinsumPlan, "tensors"),
    "BlockTensor": (smm.BlockTensor, "tensors"),
    "DistributedMatrix": (smm.distributed.DistributedMatrix, "distributed"),
}

CHOICE = "triplets sizes cases sample seed dtype op-a op-b layout atomic version"
CALLS = "repeat dtype seed device baseline json csv"
FLAGS = {
    "generate": (generate, f"{CHOICE} target arch out compile library bindings", "generate timer"),
    "tune": (tune, f"{CHOICE} device workload entries budget table again", "tuning timer"),
    "timer": (
        time_stacks,
        f"{CHOICE} device workload entries warmup repeat init baseline compare json csv plot",
        "timer",
    ),
    "timer once": (time_once, f"{CALLS} entries atomic", "timer"),
    "timer bmm": (time_batches, f"{CALLS} working-set", "timer"),
    "timer tasks": (time_tasks, f"{CALLS} atomic", "timer"),
    "timer einsum": (time_contractions, CALLS, "timer"),
    "timer task-batches": (time_task_batches, f"{CALLS} rows block-sizes batch", "timer"),
    "timer pack": (
        time_packing,
        "tile working-set padding dtype device warmup repeat json csv",
        "timer",
    ),
    "timer matmul": (
        time_products,
        "eps rows block-sizes repeat distributed dtype seed device baseline json csv",
        "timer",
    ),
}
SETTINGS = "CACHE_DIR TUNING_DIR DEVICE NUM_THREADS MPI_DEVICE_BUFFERS NVCC"

PROBLEM = "m n k dtype op_a op_b schedule"
CALL_REPORT = "version device arrays seed results"
CALL_RESULT = "dtype ok gflops gbytes_per_second max_error failure"
REPORTS = {
    "5x5x5 --entries 20 --baseline naive": (
        "version device workload init seed results",
        f"{PROBLEM} layout ok gflops source entries gbytes_per_second time_us host_us plan_ms "
        "max_error failure parameters naive_gflops naive_ratio",
    ),
    "once 5x5x5 --entries 20 --baseline none": (
        CALL_REPORT,
        f"{CALL_RESULT} m n k schedule entries checked_ms unchecked_ms planned_ms",
    ),
    "bmm 5x5x5 --working-set 4096 --baseline numpy": (
        CALL_REPORT,
        f"{CALL_RESULT} m n k matrices bmm_ms numpy_ms numpy_ratio numpy_failure",
    ),
    "tasks 5x5x5 --baseline none": (
        CALL_REPORT,
        f"{CALL_RESULT} case schedule tasks shapes planned_ms once_ms",
    ),
    "einsum mixed --baseline none": (
        CALL_REPORT,
        f"{CALL_RESULT} case subscripts tasks shapes planned_ms once_ms",
    ),
    "task-batches --rows 2": (
        CALL_REPORT,
        f"{CALL_RESULT} pattern tasks batches whole_ms device_ms",
    ),
    "pack --working-set 4096 --dtype int32": (
        "version device direction tile results",
        "dtype variant matrix_rows matrix_columns ok seconds gbytes_per_second "
        "copy_gbytes_per_second ratio failure",
    ),
    "matmul --rows 4 --baseline dense": (
        "version device seed results",
        "pattern rows products dtype eps ok gflops planned_ms symbolic_ms whole_ms first_ms "
        "dense_ms",
    ),
}
C_CONSTANTS = """
    SMM_FLOAT64 = 0, SMM_FLOAT32 = 1, SMM_COMPLEX128 = 2, SMM_COMPLEX64 = 3, SMM_OK = 0,
    SMM_BAD_TYPE = -1, SMM_BAD_SHAPE = -2, SMM_BAD_COUNT = -3, SMM_BAD_POINTER = -4,
    SMM_NO_MEMORY = -5, SMM_DEVICE_ERROR = -1000
"""
C_DECLARATIONS = """
    typedef struct smm_entry { int a, b, c; } smm_entry;
    int smm_multiply(smm_type type, int m, int n, int k, const void *a, const void *b, void *c, \
        const smm_entry *stack, int count, void *stream);
    typedef struct smm_task { int m, n, k, a, b, c; } smm_task;
    int smm_multiply_tasks(smm_type type, const void *alpha, const void *a, const void *b, \
        void *c, const smm_task *tasks, int count, void *stream);
    int smm_transpose(smm_type type, int m, int n, void *data, const int *offsets, int count, \
        void *stream);
    int smm_is_listed(smm_type type, int m, int n, int k);
    int smm_synchronize(void *stream);
    int smm_allocate(void **memory, size_t bytes);
    int smm_free(void *memory);
    const char *smm_message(int status);
"""


def public_names(owner):
    if inspect.ismodule(owner):
        return owner.__all__
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    names = {*dir(owner), *(field.name for field in fields)}
    return [name for name in names if not name.startswith("_") or name == "__call__"]


def described(owner, name):
    """Return a name with its arguments and their defaults, if it has any."""
    member = getattr(owner, name, None)
    if not inspect.isroutine(member):
        return name
    arguments = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(member).parameters.values()
        if each.name != "self"
    ]
    return f"{name}{inspect.Signature(arguments)}"


def unmentioned(words, pages):
    """Return the words that stand in no code of these pages."""
    text = "\n".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages.split())
    code = " ".join(re.findall(r"```.*?```|`.*?`", text, re.DOTALL))
    return set(words) - set(re.findall(r"--[\w-]+|\w+", code))


@pytest.mark.parametrize("name", NAMES)
def test_names_and_arguments_stay_and_are_documented(name):
    owner, page = OWNERS[name]
    expected = {" ".join(each.split()) for each in re.split("[;\n]", NAMES[name])} - {""}
    assert {described(owner, each) for each in public_names(owner)} == expected
    assert not unmentioned(set(public_names(owner)) - {"__call__"}, page)


@pytest.mark.parametrize("name", FLAGS)
def test_flags_stay_and_are_documented(name):
    command, expected, pages = FLAGS[name]
    flags = {flag for each in command.main.params for flag in each.opts if flag.startswith("-")}
    assert flags == {f"--{flag}" for flag in expected.split()}
    assert not unmentioned(flags, pages)


def test_settings_stay_and_are_documented():
    # The C library's constants are spelled like settings.
    files = set(ROOT.glob("smm/**/*.py")) - set(ROOT.glob("smm/_library/*.py"))
    source = "".join(path.read_text() for path in files)
    settings = set(re.findall(r'"(SMM_[A-Z_]+)"', source))
    assert settings == {f"SMM_{name}" for name in SETTINGS.split()}
    assert not unmentioned(settings, "api")


def keys(words):
    return set(words.split())


@pytest.mark.parametrize("arguments", REPORTS, ids=lambda arguments: arguments.split()[0])
def test_the_keys_of_reports_stay(command, tmp_path, arguments):
    assert command("timer", f"{arguments} --device cpu --repeat 1 --json j --csv c")[0] == 0
    report, (outer, inner) = json.loads((tmp_path / "j").read_text()), map(keys, REPORTS[arguments])
    assert (report["version"], set(report), set(report["results"][0])) == (1, outer, inner)
    columns = (tmp_path / "c").read_text().partition("\n")[0].split(",")
    assert set(columns) == inner - {"failure", "numpy_failure", "parameters"} | {"version"}


def test_the_keys_of_a_manifest_stay(command, tmp_path):
    assert command("generate", "5x5x5 --target c --compile --out .")[0] == 0
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (kernel,) = manifest.pop("kernels")
    assert manifest == {"format": "smm-manifest", "version": 1}
    others = "name file binary target arch layout source parameters launch"
    assert set(kernel) == keys(f"{PROBLEM} {others}")


def test_the_keys_of_a_tuning_table_stay(tmp_path):
    tuned = {make_problem((5, 5, 5)): Tuned({}, 1.0, "cc")}
    add_to_table(tmp_path / "table", Table("Card", "sm_90", tuned))
    header, entry = map(json.loads, (tmp_path / "table").read_text().splitlines())
    assert header == {"format": "smm-tuning-table", "version": 1, "device": "Card", "arch": "sm_90"}
    assert set(entry) == keys(f"{PROBLEM} kernel gflops toolchain finished")


def test_the_arrays_of_a_saved_matrix_stay(tmp_path):
    smm.BlockMatrix.identity([2], device="cpu").save(tmp_path / "matrix")
    with np.load(tmp_path / "matrix") as arrays:
        assert (arrays["format"], arrays["version"]) == ("smm-block-matrix", 1)
        assert set(arrays) == keys("format version row_sizes col_sizes indptr indices data")


def test_the_arrays_of_a_saved_tensor_stay(tmp_path):
    smm.BlockTensor.from_dense([[1.0]], [[1], [1]], device="cpu").save(tmp_path / "tensor")
    with np.load(tmp_path / "tensor") as arrays:
        assert (arrays["format"], arrays["version"]) == ("smm-block-tensor", 1)
        assert set(arrays) == keys("format version sizes_0 sizes_1 coords data")


def test_the_c_header_stays(command, tmp_path):
    """Compiled programs hold these numbers, and expect them of any libsmm.so.1."""
    assert command("generate", "5x5x5 --target c --library library")[0] == 0
    header = " ".join((tmp_path / "library" / "include" / "smm.h").read_text().split())
    constant = r"(SMM_\w+) = (-?[0-9]+)"
    assert dict(re.findall(constant, header)) == dict(re.findall(constant, C_CONSTANTS))
    for declaration in C_DECLARATIONS.strip().splitlines():
        assert " ".join(declaration.split()) in header


def test_the_bindings_stay_and_are_documented(command, tmp_path):
    """The file has the header's declarations, and the keywords of the module's functions."""
    assert command("generate", "--bindings .")[0] == 0
    header, module = (
        " ".join((tmp_path / f"include/smm_matrices.{suffix}").read_text().replace("&", "").split())
        for suffix in ("h", "f90")
    )
    found = re.findall(r"SMM_\w+ = -?[0-9]+|int smm_matrix_.*?;", header)
    found += re.findall(r"function ((?:smm_matrix_\w+|\w+_blocks_float64)\(.*?\))", module)
    assert found == (ROOT / "tests/data/bindings-1.txt").read_text().splitlines()
    words = re.findall(r"SMM_\w+|(?<=int smm_matrix_)\w+", " ".join(found))
    assert not unmentioned(words, "bindings")


def test_the_module_for_dbcsr_stays_and_is_documented(command, tmp_path):
    assert command("generate", "--bindings .")[0] == 0
    module = (tmp_path / "include/smm_matrices_dbcsr.F90").read_text()
    found = re.findall(r"function (smm_matrix_\w+)\((.*?)\)", module)
    assert found == [
        ("smm_matrix_from_dbcsr", "a, matrix, device"),
        ("smm_matrix_to_dbcsr", "a, matrix"),
    ]
    assert not unmentioned([*dict(found), "SMM_DBCSR_MPI"], "bindings")
