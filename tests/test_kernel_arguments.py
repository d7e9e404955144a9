"""Each argument of a launch arrives where the kernel reads it."""

import numpy as np
import pytest

from smm._codegen.rendering import Source
from smm._devices.cuda.arguments import padded

ECHO = Source(
    "echo",
    """
template <class Real> struct alignas(2 * sizeof(Real)) Pair { Real re, im; };
extern "C" __global__ void echo(double* to, Pair<double> z, int i, Pair<float> c, int j) {
  to[0] = z.re, to[1] = z.im, to[2] = i, to[3] = c.re, to[4] = c.im, to[5] = j;
}
""",
)


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("PPDi", "PPDi"),
        ("PDi", "PxxxxxxxxDi"),
        ("PFi", "PFi"),
        ("iF", "ixxxxF"),
        ("iDiD", "ixxxxxxxxxxxxDixxxxxxxxxxxxD"),
        ("fqfd", "fxxxxqfxxxxd"),
    ],
)
def test_pycuda_is_told_to_align_each_argument_to_its_size(signature, expected):
    assert padded(signature) == expected


@pytest.mark.parametrize("device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_complex_arguments_arrive_after_an_odd_number_of_words(device, request):
    backend = request.getfixturevalue(device)
    function, found = backend.load(ECHO, "PDiFi"), backend.upload(np.zeros(6))
    with backend.queue(None) as queue:
        queue.launch(function, 1, 1, 0, found.pointer, 1 + 2j, 3, 4 + 5j, 6)
    backend.synchronize()
    assert backend.download(found).tolist() == [1, 2, 3, 4, 5, 6]
