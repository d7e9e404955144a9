"""`smm.dbcsr.process` works in place on flat buffers of column-major blocks."""

from functools import partial

import numpy as np
import pytest
from cases import assert_close, get, make_dbcsr_case, put

import smm
from smm._core.checks import DTYPES

TRIPLET = 5, 7, 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("side", ["host", "device", "trusted"])
def test_offsets_need_not_be_multiples_of_the_block_size(backend, dtype, side):
    a, b, c, stack, expected = make_dbcsr_case(TRIPLET, dtype)
    a, b, c = map(partial(put, backend), (a, b, c))
    stack = stack.tolist() if side == "host" else put(backend, stack)
    assert smm.dbcsr.process(stack, a, b, c, *TRIPLET, check=side != "trusted") is c
    assert_close(get(backend, c), expected, 60)


def test_large_blocks(backend):
    a, b, c, stack, expected = make_dbcsr_case((96, 81, 33), "float64", (1, 2))
    found = smm.dbcsr.process(stack, *map(partial(put, backend), (a, b, c)), 96, 81, 33)
    assert_close(get(backend, found), expected, 66)


def test_blocks_of_c_may_overlap(backend):
    ones, stack = put(backend, np.ones(35)), [(1, 1, 1), (1, 1, 2)] * 3000
    found = smm.dbcsr.process(stack, ones, ones, put(backend, np.zeros(36)), *TRIPLET)
    assert get(backend, found).tolist() == [9000, *[18000] * 34, 9000]


def test_an_empty_stack_changes_nothing(backend):
    a, b, c = (put(backend, np.ones(size)) for size in (0, 0, 4))
    assert get(backend, smm.dbcsr.process([], a, b, c, *TRIPLET)).tolist() == [1] * 4


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize("beyond", ["start", "end"])
def test_an_offset_one_beyond_a_buffer_is_refused(backend, on_device, column, beyond):
    a, b, c, stack, _ = make_dbcsr_case(TRIPLET, "float64")
    stack[4, column] = 0 if beyond == "start" else stack[:, column].max() + 1
    arrays = [put(backend, x.copy()) for x in (a, b, c)]
    with pytest.raises(IndexError, match=rf"stack\[4, {column}\] is .*one-based"):
        smm.dbcsr.process(put(backend, stack) if on_device else stack, *arrays, *TRIPLET)
    np.testing.assert_array_equal(get(backend, arrays[2]), c)


def test_wrong_forms_are_refused(emulated):
    a, b, c, stack, _ = make_dbcsr_case(TRIPLET, "float64")
    with pytest.raises(ValueError, match="pass a flat buffer"):
        smm.dbcsr.process(stack, a[None], b, c, *TRIPLET)
    with pytest.raises(ValueError, match="c shares memory with a"):
        smm.dbcsr.process(stack, c, b, c, *TRIPLET)
    with pytest.raises(TypeError, match="check is 'False'"):
        smm.dbcsr.process(stack, a, b, c, *TRIPLET, check="False")
    with pytest.raises(TypeError, match="must be int32"):
        smm.dbcsr.process(*map(emulated.upload, (stack.astype(np.int64), a, b, c)), *TRIPLET)
