"""`dbcsr.transpose` transposes the blocks that it is given, and changes nothing else."""

from functools import partial

import numpy as np
import pytest
from cases import compiler_or_skip, get, put

import smm
from smm._codegen.targets import gpu_target
from smm._layout.transposition import transposing_kernel


def scattered_blocks(m, n, count, dtype):
    """Return shuffled offsets with uneven gaps, a buffer of any bits, and what it should become."""
    random = np.random.default_rng(0)
    offsets = np.cumsum(random.integers(0, 3, count)) + np.arange(count) * m * n
    length = offsets[-1] + m * n
    data = np.frombuffer(random.bytes(length * np.dtype(dtype).itemsize), dtype).copy()
    expected = data.copy()
    for start in offsets:
        block = data[start : start + m * n].reshape((m, n), order="F")
        expected[start : start + m * n] = block.T.ravel(order="F")
    return random.permutation(offsets), data, expected


def check(backend, m, n, count, dtype="float64", place=np.asarray, **options):
    offsets, data, expected = scattered_blocks(m, n, count, dtype)
    buffer = put(backend, data)
    assert smm.dbcsr.transpose(place(offsets), buffer, m, n, **options) is buffer
    np.testing.assert_array_equal(get(backend, buffer).view("u4"), expected.view("u4"))


@pytest.mark.parametrize(
    ("m", "n", "count", "dtype"),
    [
        (23, 23, 5, "float64"),
        (5, 13, 70, "float32"),
        (2, 3, 400, "complex64"),
        (16, 4, 11, "complex128"),
        (1, 7, 3, "float64"),
        (78, 77, 2, "float64"),
        (81, 79, 3, "float64"),
        (2, 8192, 2, "float32"),
        (1100, 3, 2, "complex128"),
        (700, 401, 2, "float64"),
    ],
)
def test_blocks_of_any_size_and_dtype(backend, m, n, count, dtype):
    check(backend, m, n, count, dtype)


@pytest.mark.parametrize("checked", [True, False])
def test_offsets_on_the_device(backend, checked):
    check(backend, 23, 23, 5, place=lambda at: put(backend, at.astype(np.int32)), check=checked)


def test_large_blocks_take_turns_in_the_scratch_memory(backend, monkeypatch):
    monkeypatch.setattr("smm._layout.transposition.GPU_SCRATCH_BYTES", 2 * 81 * 79 * 8)
    check(backend, 81, 79, 5)


def test_many_blocks_on_several_threads(cpu, monkeypatch):
    monkeypatch.setenv("SMM_NUM_THREADS", "3")
    check(cpu, 23, 23, 1000)


def test_unchecked_offsets_are_not_waited_for(emulated, monkeypatch):
    offsets, data = emulated.upload(np.zeros(1, np.int32)), emulated.upload(np.zeros(23 * 23))
    monkeypatch.setattr(emulated, "download", None)
    smm.dbcsr.transpose(offsets, data, 23, 23, check=False)


@pytest.mark.parametrize("length", [0, 6])
def test_no_offsets(backend, length):
    data = put(backend, np.arange(float(length)))
    smm.dbcsr.transpose([], data, 2, 3)
    assert get(backend, data).tolist() == list(range(length))


def test_a_block_that_reaches_beyond_element_2_to_the_31(cpu, tmp_path):
    data = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=2**31 + 5)
    data[-6:] = range(6)
    smm.dbcsr.transpose([2**31 - 1], data, 2, 3)
    assert data[-6:].tolist() == [0, 2, 4, 1, 3, 5]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("offsets", "kind", "message"),
    [
        ([0, -1], IndexError, r"offsets\[1\] is -1"),
        ([0, 15], IndexError, r"offsets\[1\] is 15.*use 0 to 14"),
        ([6, 0, 6], ValueError, r"offsets\[0\] is 6 and offsets\[2\] is 6"),
        ([12, 0, 7], ValueError, r"offsets\[2\] is 7 and offsets\[0\] is 12"),
        ([[0, 6]], ValueError, "must be a flat list"),
    ],
)
def test_wrong_offsets_change_nothing(backend, on_device, offsets, kind, message):
    data = put(backend, np.arange(20.0))
    offsets = put(backend, np.array(offsets, np.int32)) if on_device else offsets
    with pytest.raises(kind, match=message) as caught:
        smm.dbcsr.transpose(offsets, data, 2, 3, check=on_device)
    assert isinstance(caught.value, smm.SmmError)
    assert get(backend, data).tolist() == list(range(20))


def test_offsets_on_a_gpu_must_be_int32(emulated):
    with pytest.raises(TypeError, match="must be int32"):
        smm.dbcsr.transpose(emulated.upload(np.array([0])), emulated.upload(np.zeros(6)), 2, 3)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"offsets": [2**32 + 1]}, IndexError, "4294967297"),
        ({"offsets": [0.0]}, TypeError, "integers"),
        ({"data": np.zeros((2, 6))}, ValueError, "flat buffer"),
        ({"data": np.zeros(12, np.float16)}, TypeError, "float16"),
        ({"data": np.frombuffer(bytes(96))}, ValueError, "read-only"),
        ({"m": 0}, ValueError, "m is 0"),
        ({"n": 8193}, ValueError, "n is 8193"),
        ({"check": "no"}, TypeError, "check"),
    ],
)
def test_wrong_calls_are_refused(change, kind, message):
    with pytest.raises(kind, match=message) as caught:
        smm.dbcsr.transpose(**{"offsets": [0], "data": np.zeros(12), "m": 2, "n": 3, **change})
    assert isinstance(caught.value, smm.SmmError)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "gfx90a"])
def test_the_kernels_compile_for_gpus(arch):
    target = gpu_target("hip" if arch.startswith("gfx") else "cuda", arch)
    compiler = compiler_or_skip(target)
    kernel = partial(transposing_kernel, target, 8, n=23, elements=1024)
    sources = [kernel(kind, m=500, rows=89, columns=11) for kind in ("save", "patches")]
    sources.append(kernel("groups", m=5, group=8))
    assert compiler.compile("\n".join(source.text for source in sources))
