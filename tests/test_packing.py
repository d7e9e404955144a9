"""`pack` and `unpack` move every element, bit for bit, to where NumPy puts it."""

import itertools
import math
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from cases import compiler_or_skip, get, put, view

import smm
from smm._bench import packing as timer
from smm._bench.measuring import Method
from smm._codegen.compilers import CCompiler, compile_file
from smm._codegen.targets import gpu_target
from smm._core.libraries import look_at, operand
from smm._layout.packing import move
from smm._layout.patches import Tiling, packing_kernel

VARIANTS = list(itertools.product((False, True), repeat=2))
PLAIN, OUTER, INNER, BOTH = VARIANTS


def random_bits(shape, dtype):
    """Any bit pattern, so signalling NaNs too."""
    data = np.random.default_rng(0).bytes(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def tiles_of(matrix, tile, inner, outer):
    (height, width), (rows, columns) = matrix.shape, tile
    padded = np.pad(matrix, ((0, -height % rows), (0, -width % columns)))
    tiles = padded.reshape(-(-height // rows), rows, -(-width // columns), columns).swapaxes(1, 2)
    tiles = tiles.swapaxes(2, 3) if inner else tiles
    return np.ascontiguousarray(tiles.swapaxes(0, 1) if outer else tiles)


def assert_same_bits(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32))


def upload_from(backend, array, start):
    """Return the array on the device, `start` elements into a buffer that it ends."""
    buffer = put(backend, np.concatenate([np.ones(start, array.dtype), array.ravel()]))
    return view(buffer, start, array.shape)


def check_both_ways(backend, shape, tile, variant, dtype="float32", start=0):
    flags = dict(zip(("transpose_inner", "transpose_outer"), variant, strict=True))
    matrix = random_bits(shape, dtype)
    tiles = tiles_of(matrix, tile, *variant)
    packed = smm.pack(upload_from(backend, matrix, start), tile, **flags)
    assert_same_bits(get(backend, packed), tiles)
    unpacked = smm.unpack(upload_from(backend, tiles, start), shape, **flags)
    assert_same_bits(get(backend, unpacked), matrix)


@pytest.mark.parametrize("variant", VARIANTS)
def test_whole_and_ragged_matrices(backend, variant):
    for shape in ((72, 136), (70, 132), (67, 531), (1, 1), (3, 70), (70, 3)):
        check_both_ways(backend, shape, (8, 8), variant)


@pytest.mark.parametrize(
    ("tile", "shape", "variant", "dtype"),
    [
        ((16, 16), (80, 100), BOTH, "int32"),
        ((1, 1), (70, 67), OUTER, "float32"),
        ((5, 3), (71, 68), INNER, "float64"),
        ((23, 23), (70, 70), BOTH, "complex64"),
        ((4, 6), (70, 37), BOTH, "complex128"),
        ((300, 520), (310, 523), INNER, "float32"),
        ((131, 259), (140, 270), OUTER, "float64"),
        ((8192, 1), (600, 3), PLAIN, "float32"),
        ((3, 8192), (4, 600), BOTH, "float32"),
    ],
    ids=str,
)
def test_tiles_of_any_size_and_dtype(backend, tile, shape, variant, dtype):
    check_both_ways(backend, shape, tile, variant, dtype)


@pytest.mark.parametrize("start", [1, 2, 3])
def test_a_view_may_start_at_any_element(backend, start):
    check_both_ways(backend, (16, 72), (8, 8), PLAIN, start=start)


@pytest.mark.parametrize("shape", [(0, 0), (0, 9), (9, 0)])
def test_an_empty_matrix_has_no_tiles(backend, shape):
    check_both_ways(backend, shape, (8, 4), BOTH)


def test_the_padding_is_not_unpacked(backend):
    tiles = put(backend, np.arange(64, dtype=np.int32).reshape(1, 1, 8, 8))
    assert get(backend, smm.unpack(tiles, (2, 2))).tolist() == [[0, 1], [8, 9]]


def test_a_new_shape_of_matrix_needs_no_new_kernel(backend):
    smm.pack(put(backend, np.ones((8, 8), np.float32)), (8, 8))
    before = packing_kernel.cache_info().misses
    smm.pack(put(backend, np.ones((13, 21), np.int32)), (8, 8))
    assert packing_kernel.cache_info().misses == before


@pytest.mark.parametrize("variant", VARIANTS)
def test_large_results_on_several_threads(cpu, monkeypatch, variant):
    monkeypatch.setenv("SMM_NUM_THREADS", "3")
    check_both_ways(cpu, (1501, 1499), (8, 8), variant)


@pytest.mark.parametrize("unpacks", [False, True])
def test_writes_past_the_cache_stay_inside_the_result(cpu, monkeypatch, unpacks):
    monkeypatch.setattr("smm._layout.packing._LEAST_BYTES_PAST_CACHE", 0)
    matrix = random_bits((21, 43), "float32")
    tiles = tiles_of(matrix, (8, 8), *BOTH)
    expected = matrix if unpacks else tiles
    for start in range(16):
        buffer = np.ones(expected.size + 32, np.float32)
        result = view(buffer, start, expected.shape)
        sides = (result, tiles) if unpacks else (matrix, result)
        with cpu.queue() as queue:
            move(queue, Tiling(8, 8, 4, *BOTH), *map(look_at, sides), unpacks=unpacks)
        assert_same_bits(result, expected)
        assert (np.delete(buffer, np.s_[start : start + expected.size]) == 1).all()


def test_the_cpu_finds_tiles_beyond_element_2_to_the_31(cpu, tmp_path):
    tiles = np.memmap(tmp_path / "sparse", np.int32, "w+", shape=(1, 35, 8192, 8192))
    tiles[0, :, 0] = matrix = random_bits((35, 8192), "int32")
    assert_same_bits(smm.unpack(tiles, (1, matrix.size)), matrix.reshape(1, -1))


def test_a_gpu_finds_rows_and_tiles_beyond_element_2_to_the_31(emulated, tmp_path):
    """Only the first thread block runs: the whole matrix would take hours."""
    matrix = np.memmap(tmp_path / "matrix", np.int32, "w+", shape=(9, 2**28))
    tiles = np.memmap(tmp_path / "tiles", np.int32, "w+", shape=(2, 2**25, 8, 8))
    matrix[:, :8] = random_bits((9, 8), "int32")
    sides = [operand("array", emulated.adopt(each)) for each in (matrix, tiles)]
    with emulated.queue() as queue:
        first = SimpleNamespace(device=emulated)
        first.launch = lambda source, _, **arguments: queue.launch(source, 1, **arguments)
        move(first, Tiling(8, 8, 4), *sides, unpacks=False)
    assert_same_bits(tiles[:, :1], tiles_of(matrix[:, :8], (8, 8), *PLAIN))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [PLAIN, BOTH])
def test_a_matrix_of_more_than_2_to_the_31_elements(cuda, variant):
    torch = pytest.importorskip("torch")
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB on the GPU")
    flags = dict(zip(("transpose_inner", "transpose_outer"), variant, strict=True))
    matrix = torch.empty((2**16 + 16, 2**15), dtype=torch.int32, device="cuda").random_()
    tiles = smm.pack(matrix, (8, 8), **flags)
    axes = (2, 0, 3, 1) if variant == BOTH else (0, 2, 1, 3)
    assert torch.equal(tiles, matrix.view(-1, 8, 2**12, 8).permute(axes))
    assert torch.equal(smm.unpack(tiles, matrix.shape, **flags), matrix)


MATRIX, TILES = np.zeros((9, 4)), np.zeros((3, 2, 4, 2))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: smm.pack([[1.0]], (2, 2)), TypeError, "matrix has type list"),
        (lambda: smm.pack(TILES, (2, 2)), ValueError, r"must be \(rows, columns\)"),
        (lambda: smm.pack(MATRIX.T, (2, 2)), ValueError, "not C-contiguous"),
        (lambda: smm.pack(MATRIX.astype("int64"), (2, 2)), TypeError, "is int64"),
        (lambda: smm.pack(MATRIX, 2), TypeError, "tile is 2"),
        (lambda: smm.pack(MATRIX, (2, 2.0)), TypeError, "two integers"),
        (lambda: smm.pack(MATRIX, (2, True)), TypeError, "two integers"),
        (lambda: smm.pack(MATRIX, (2, 2, 2)), ValueError, "two integers"),
        (lambda: smm.pack(MATRIX, (0, 2)), ValueError, r"tile\[0\] is 0"),
        (lambda: smm.pack(MATRIX, (2, 8193)), ValueError, r"tile\[1\] is 8193"),
        (lambda: smm.pack(MATRIX, (2, 2), transpose_inner="no"), TypeError, "transpose_inner"),
        (lambda: smm.pack(MATRIX[:0], (2, 2), stream="main"), TypeError, "stream"),
        (lambda: smm.unpack(MATRIX, (9, 4)), ValueError, "tiles has shape"),
        (lambda: smm.unpack(TILES, (8, 4)), ValueError, r"packs into \(2, 2, 4, 2\)"),
        (lambda: smm.unpack(TILES, (9, 4), transpose_outer=True), ValueError, "packs into"),
        (lambda: smm.unpack(TILES[:0], (-1, 4)), ValueError, "negative"),
        (lambda: smm.unpack(TILES[:, :, :0], (0, 4)), ValueError, r"tiles.shape\[2\] is 0"),
    ],
)
def test_wrong_calls_are_refused(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, smm.SmmError)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "gfx90a"])
def test_the_kernels_compile_for_gpus(arch):
    target = gpu_target("hip" if arch.startswith("gfx") else "cuda", arch)
    compiler = compiler_or_skip(target)
    kernels = (
        packing_kernel(Tiling(8, 8, 4), target, unpacks=False),
        packing_kernel(Tiling(5, 300, 16, *BOTH), target, unpacks=True),
    )
    assert compiler.compile("\n".join(source.text for source, _ in kernels))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_keeps_the_vector_accesses_whole():
    source, _ = packing_kernel(Tiling(8, 8, 4, *BOTH), gpu_target("cuda", "sm_90"), unpacks=True)
    code = compile_file(["nvcc", "-ptx", "-arch=sm_90"], source.text, "kernel.cu", "")
    assert b"ld.global.v4" in code
    assert b"st.global.v4" in code


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("arch", ["x86-64", "haswell", "skylake-avx512"])
def test_the_kernels_compile_for_each_vector_width(arch):
    compiler = CCompiler(arch)
    source, _ = packing_kernel(Tiling(16, 16, 4, *BOTH), compiler.target, unpacks=False)
    assert compiler.compile(source.text)


@pytest.mark.parametrize("direction", ["pack", "unpack"])
def test_the_timer_checks_and_times_each_variant(backend, direction):
    shape = timer.matrix_shape((8, 8), "int32", 2**13, 3)
    results = list(timer.time_packing(direction, backend, "int32", (8, 8), shape, Method(0, 1)))
    assert [result.variant for result in results] == ["plain", "inner", "outer", "both"]
    for result in results:
        assert result.ok
        assert (result.matrix_rows, result.matrix_columns) == (29, 29)
        assert result.ratio == result.gbytes_per_second / result.copy_gbytes_per_second


def does_nothing(*arguments, **options):
    pass


def swaps_two_elements(queue, tiling, matrix, tiles, *, unpacks):
    move(queue, tiling, matrix, tiles, unpacks=unpacks)
    flat = tiles.owner.reshape(-1)
    flat[[0, -1]] = flat[[-1, 0]]


def fails_to_launch(*arguments, **options):
    raise smm.DeviceError("no launch")


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (does_nothing, "1,024 of 1,024 elements are wrong"),
        (swaps_two_elements, "2 of 1,024 elements are wrong"),
        (fails_to_launch, "no launch"),
    ],
)
def test_the_timer_gives_a_wrong_kernel_no_speed(cpu, monkeypatch, fault, error):
    monkeypatch.setattr(timer, "move", fault)
    results = list(timer.time_packing("pack", cpu, "float32", (8, 8), (31, 31), Method()))
    assert {(each.ok, each.failure) for each in results} == {(False, error)}
    assert {(each.seconds, each.gbytes_per_second, each.ratio) for each in results} == {
        (None, None, None)
    }


@pytest.mark.parametrize(("working_set", "padding"), [(100, 0), (2**13, 8), (2**13, -1)])
def test_the_timer_refuses_what_makes_no_matrix(working_set, padding):
    with pytest.raises(smm.SmmError, match="8x8"):
        timer.matrix_shape((8, 8), "float32", working_set, padding)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(128, 192), (67, 131)], ids=str)
def test_in_allocations_of_their_own_for_compute_sanitizer(cuda, shape):
    matrix = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    flags = {"transpose_inner": True, "transpose_outer": True}
    tiles = smm.pack(cuda.upload(matrix), (8, 16), **flags)
    whole = cuda.download(smm.unpack(tiles, shape, **flags))
    flat = cuda.download(smm.dbcsr.transpose([0], cuda.upload(matrix.ravel()), *shape[::-1]))
    np.testing.assert_array_equal(whole, matrix)
    np.testing.assert_array_equal(flat, matrix.T.ravel())
