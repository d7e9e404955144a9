"""A kernel's one declaration of its arguments checks a launch, and puts each where it is read."""

import numpy as np
import pytest
from cases import raw_source
from matrices import FEW, matrix

import smm
from smm._codegen.source import Declarations
from smm._core.libraries import look_at
from smm._devices.device import Launch
from smm._sparse.elementwise import combine

ECHO = raw_source(
    "echo",
    "double* to, element z, int i, value c, int j",
    """
template <class Real> struct alignas(2 * sizeof(Real)) Pair { Real re, im; };
using element = Pair<double>;
using value = Pair<float>;
extern "C" __global__ void echo(ARGUMENTS) {
  to[0] = z.re, to[1] = z.im, to[2] = i, to[3] = c.re, to[4] = c.im, to[5] = j;
}
""",
)


@pytest.mark.parametrize("device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_complex_arguments_arrive_after_an_odd_number_of_words(device, request):
    backend = request.getfixturevalue(device)
    found = backend.upload(np.zeros(6))
    launch = Launch(backend.load(ECHO), 1, j=6, z=1 + 2j)
    with backend.queue() as queue:
        launch(queue, c=4 + 5j, to=found, i=3)
        assert queue.download(found).tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("on_host", "text", "offsets"),
    [
        (False, "int i, element z, int j, value c", [0, 16, 32, 40]),
        (True, "int i; element z; int j; value c;", [0, 8, 24, 28]),
        (False, "float x, const long long* __restrict__ p, /* a, b */ double y[2]", [0, 8, 16]),
    ],
)
def test_arguments_are_aligned_as_their_compiler_does(on_host, text, offsets):
    declare = Declarations(on_host=on_host, element=np.complex128, value=np.complex64)
    declare.arguments(text)
    assert [offset for offset, _ in declare.declared.fields.values()] == offsets


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"i": 3.0}, "cannot take its i"),
        ({"i": 2**31}, "cannot take its i"),
        ({"z": None}, "cannot take its z"),
        ({"to": look_at(np.zeros(6, np.float32))}, "its to.*float32, not float64"),
        ({"to": np.zeros(6)}, "cannot take its to"),
        ({"k": 1}, "cannot take its k"),
        ({"j": ...}, "lacks j"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_launched(emulated, changes, message):
    arguments = {"to": emulated.empty(6, float), "z": 1, "i": 3, "c": 4, "j": 6} | changes
    before = len(emulated.launched)
    with emulated.queue() as queue, pytest.raises(TypeError, match=f"echo.*{message}"):
        queue.launch(ECHO, 1, **{key: each for key, each in arguments.items() if each is not ...})
    assert len(emulated.launched) == before


def test_two_names_in_one_declaration_are_refused():
    with pytest.raises(TypeError, match="one type and one name"):
        Declarations().struct("Job", lambda: "const double *a, *b;")


def test_an_integer_serves_as_a_factor(backend):
    A, a = matrix(backend, FEW, FEW)
    with A._queue() as queue:
        doubled = combine(queue, A._values.pattern, A._values, 2)
    np.testing.assert_array_equal(smm.BlockMatrix(doubled).to_dense(), 2 * a)


def test_a_struct_is_padded_to_its_alignment():
    declare = Declarations()
    declare.struct("S", lambda: "double* out; int n;")
    declare.arguments("S s, int x")
    assert declare.declared.fields["x"][0] == 16


def test_an_unknown_type_is_named():
    with pytest.raises(TypeError, match="flag has type bool; use one of int"):
        Declarations().arguments("bool flag")
