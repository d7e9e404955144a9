"""A wrong call gets an `SmmError` that names the cause, before c changes."""

import pickle

import numpy as np
import pytest
from cases import get, put, view

import smm
from smm._core.limits import MAX_ENTRIES


def good_call():
    blocks = {"a": np.ones((2, 3, 4)), "b": np.ones((2, 4, 5)), "c": np.ones((2, 3, 5))}
    return {**blocks, "stack": [(0, 1, 1)], "beta": 2}


def read_only(array):
    array.flags.writeable = False
    return array


def many(shape, dtype):
    return np.broadcast_to(np.zeros(1, dtype), shape)


def arrays_of(dtype):
    return {name: good_call()[name].astype(dtype) for name in "abc"}


WRONG_CALLS = [
    ({"a": np.ones((3, 4))}, ValueError, r"a has shape \(3, 4\)"),
    ({"b": np.ones((2, 5, 4))}, ValueError, "k is 4 .* k is 5"),
    ({"op_a": "T"}, ValueError, "k is 3 with op_a='T'"),
    ({"c": np.ones((2, 5, 3))}, ValueError, r"must be \(2, 3, 5\)"),
    ({"a": np.ones((2, 3, 0)), "b": np.ones((2, 0, 5))}, ValueError, "k is 0"),
    ({"a": np.ones((1, 3, 8193)), "b": np.ones((2, 8193, 5))}, ValueError, "1 to 8192"),
    ({"a": np.ones((2, 3, 4), np.float32)}, TypeError, "b has dtype float64 but a has float32"),
    ({"a": np.ones((2, 3, 4), int)}, TypeError, "int64; use one of float64"),
    ({"a": np.ones((2, 3, 4), ">f8")}, TypeError, "byte-swapped"),
    ({"a": [[[1.0]]]}, TypeError, "a has type list"),
    ({"a": np.ma.ones((2, 3, 4))}, TypeError, "masked"),
    ({"a": np.ones((2, 4, 3)).mT}, ValueError, "a has .* not C-contiguous"),
    ({"c": np.ones((4, 3, 5))[::2]}, ValueError, "c has .* not C-contiguous"),
    ({"a": np.zeros(193, np.uint8)[1:].view(float).reshape(2, 3, 4)}, ValueError, "multiple of 8"),
    ({"c": read_only(np.ones((2, 3, 5)))}, ValueError, "c is read-only"),
    ({"stack": [(0, 0, 0), (0, 2, 0)]}, IndexError, r"stack\[1, 1\] is 2, but b has 2 blocks"),
    ({"stack": [(0, 0, -1)]}, IndexError, r"stack\[0, 2\] is -1"),
    ({"stack": [(2**32 + 1, 0, 0)]}, IndexError, "is 4294967297"),
    ({"stack": np.array([(2**63, 0, 0)], np.uint64)}, IndexError, "is 9223372036854775808"),
    ({"stack": [(0.0, 0.0, 0.0)]}, TypeError, "must hold integers"),
    ({"stack": [(True, False, True)]}, TypeError, "must hold integers"),
    ({"stack": [0, 0, 0]}, ValueError, r"must be \(entries, 3\)"),
    ({"stack": [(0, 0, 0), (0, 0)]}, ValueError, "not a regular array"),
    ({"stack": many((MAX_ENTRIES + 1, 3), np.int32)}, ValueError, "above the limit"),
    ({"op_b": "t"}, ValueError, "op_b is 't'"),
    ({"alpha": 1j}, TypeError, "blocks are real"),
    ({"alpha": "2"}, TypeError, "alpha has type str"),
    ({"beta": np.ones(2)}, TypeError, "beta has type ndarray"),
    ({"alpha": 10**400}, ValueError, "too large"),
    (arrays_of("float32") | {"alpha": -1e39}, ValueError, "alpha is .* range of float32"),
    (arrays_of("complex64") | {"beta": 1e39j}, ValueError, "beta is .* range of complex64"),
    ({"deterministic": "False"}, TypeError, "pass True or False"),
    ({"device": "gpu"}, ValueError, "device is 'gpu'"),
    ({"device": 0}, TypeError, "device is 0"),
    ({"device": "cuda:99"}, smm.DeviceError, "driver|cuda-bindings|CUDA|no cuda:99"),
    ({"device": "hip:99"}, smm.DeviceError, "AMD|HIP|hip"),
    ({"stream": "default"}, TypeError, "stream has type str"),
    ({"stream": -1}, ValueError, "not a stream's handle"),
]


@pytest.mark.parametrize(
    ("changes", "kind", "message"), WRONG_CALLS, ids=[row[2] for row in WRONG_CALLS]
)
def test_a_wrong_argument_is_named_and_c_is_unchanged(changes, kind, message):
    arguments = good_call() | changes
    with pytest.raises(kind, match=message) as caught:
        smm.multiply_stack(**arguments)
    assert isinstance(caught.value, smm.SmmError)
    assert (arguments["c"] == 1).all()


@pytest.mark.parametrize("name", ["a", "b"])
def test_c_may_not_overlap_an_input(backend, name):
    buffer = put(backend, np.ones(16))
    other, first, last = (view(buffer, start, (1, 2, 2)) for start in (0, 8, 11))
    with pytest.raises(ValueError, match=f"c shares memory with {name}"):
        smm.multiply_stack(**{"a": other, "b": other, name: first}, c=last, stack=[(0, 0, 0)])


def test_host_and_device_arrays_do_not_mix(emulated):
    arguments = good_call()
    on_device = {name: emulated.upload(arguments[name]) for name in "abc"}
    with pytest.raises(ValueError, match="c is on the host but b is on a GPU"):
        smm.multiply_stack(**arguments | {"b": on_device["b"]})
    with pytest.raises(ValueError, match="device is 'cpu', but c is on a GPU"):
        smm.multiply_stack(**arguments | on_device, device="cpu")
    plan = smm.plan_stack(*(arguments[name] for name in "abc"), [])
    with pytest.raises(ValueError, match="the plan is for the CPU"):
        plan(**on_device)


class Foreign:
    """Any library's device array."""

    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


def test_the_array_interface_is_honoured(emulated):
    a, b, c = (emulated.upload(np.ones((1, 2, 2))) for _ in "abc")
    for changes, message in [
        ({"data": (c.pointer, True)}, "c is read-only"),
        ({"strides": (32, 8, 16)}, "not C-contiguous"),
        ({"mask": a}, "has a mask"),
    ]:
        with pytest.raises(smm.SmmError, match=message):
            smm.multiply_stack(a, b, Foreign(c, **changes), [(0, 0, 0)])
    # The stride of an axis of length one means nothing.
    smm.multiply_stack(a, b, Foreign(c, strides=(0, 16, 8)), [(0, 0, 0)])
    assert (get(emulated, c) == 3).all()


def test_a_plan_refuses_other_shapes_and_dtypes():
    a, b, c = np.ones((3, 2, 2, 2))
    plan = smm.plan_stack(a, b, c, [(1, 1, 1)])
    with pytest.raises(ValueError, match=r"b has shape \(1, 2, 2\), but the plan is for"):
        plan(a, b[:1], c)
    with pytest.raises(TypeError, match="c has dtype float32, but the plan is for float64"):
        plan(a, b, c.astype(np.float32))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(plan)


def test_a_bad_thread_count_is_found_before_beta_applies(monkeypatch):
    arguments = good_call()
    monkeypatch.setenv("SMM_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="SMM_NUM_THREADS is 'many'"):
        smm.multiply_stack(**arguments)
    assert (arguments["c"] == 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"m": 0}, "m is 0"),
        ({"m": 2.0}, "pass an integer"),
        ({"m": "4; abort()"}, "pass an integer"),
        ({"dtype": "half"}, "float16"),
        ({"target": "metal"}, "target is 'metal'"),
        ({"arch": "sm_90 -o /tmp/x"}, "arch is"),
        ({"arch": "gfx950", "target": "hip"}, "gfx90a"),
        ({"arch": "native\n#error", "target": "c"}, "arch is"),
    ],
)
def test_render_lets_no_text_into_the_source(options, message):
    with pytest.raises(smm.SmmError, match=message):
        smm.render(**{"m": 4, "n": 4, "k": 4} | options)
