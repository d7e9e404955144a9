"""The emulator notices faulty kernels, and its tensor cores are laid out as a card's are."""

from dataclasses import replace

import numpy as np
import pytest
from cases import check, first_guess, get, make_case, multiply, raw_source
from emulator import PRIMITIVES, EmulatedDevice, KernelFault

from smm._stacks.kernels.direct import Direct
from smm._stacks.kernels.family import render_kernel
from smm._stacks.kernels.staged import Staged
from smm._stacks.problem import make_problem


class PlantingDevice(EmulatedDevice):
    """Changes a piece of text in each kernel that it loads."""

    def __init__(self, right, wrong):
        super().__init__(seed=1)
        self._right, self._wrong = right, wrong

    def load(self, source):
        assert self._right in PRIMITIVES.sub("", source.text), "the template has changed"
        return super().load(replace(source, text=source.text.replace(self._right, self._wrong)))


def sample_kernel(family, target):
    """Return a kernel with ragged edges and several warps, which take k in several steps."""
    warps = {"warps_down": 2, "warps_across": 2, "stages": 3} if family is Staged else {}
    problem = make_problem((14, 14, 14))
    return first_guess(family, problem, target, rows=8, columns=8, depth=8, **warps)


def check_planted(family, right, wrong):
    backend = PlantingDevice(right, wrong)
    check(backend, sample_kernel(family, backend.target), runs=(1, 2, 40), beta=0.5)


@pytest.mark.parametrize("family", [Direct, Staged])
def test_the_samples_pass_with_nothing_planted(family):
    check_planted(family, "lesser", "lesser")


WRONG_ANSWERS = {
    "wrong index": (Direct, "return row * K + k;", "return k * M + row;"),
    "last entry dropped": (Direct, "index < end; index +=", "index < end - 1; index +="),
    "scratch never written": (Staged, "mine[parked(lane, i, j, e)] = accumulators[i][j][e];", ""),
    "shared memory never written": (Direct, "if (split > 0)\n", "if (split > 1)\n"),
}


@pytest.mark.parametrize("fault", WRONG_ANSWERS)
def test_a_planted_fault_changes_the_answer(fault):
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_planted(*WRONG_ANSWERS[fault])


REPORTS = {
    "read past a": (Direct, "inside && tile.has_row(i)", "inside", "read .* outside every array"),
    "read past the stack": (Direct, "end - 1)]", "end)]", "read .* outside every array"),
    "write past c": (Direct, "if (exists) *to", "*to", "write .* outside every array"),
    "ring too long": (Staged, "STAGES = 3", "STAGES = 4", "outside shared memory"),
    "misaligned copy": (Staged, "my_line * Panel::PITCH + my_x", "1 + my_x", "misaligned"),
    "no wait": (Staged, "wait_copies<STAGES - 2>();", "", "not awaited"),
    "wait too short": (Staged, "<STAGES - 2>", "<STAGES - 1>", "not awaited"),
    "no barrier for copies": (Staged, "sync_block();", "", "not awaited|race"),
    "no barrier for split-K": (Direct, "sync_block();", "", "race"),
    "barrier in one warp": (Direct, "sync_block();", "if (!split) sync_block();", "deadlock"),
    "mma in some lanes": (
        Staged,
        "multiply(accumulators, f)",
        "if (lane) multiply(accumulators, f)",
        "diverges",
    ),
    "other arguments": (Direct, "int tasks)", "long long tasks)", "signature"),
    "launch bounds": (Direct, "bounds__(THREADS)", "bounds__(THREADS / 2)", "launch bounds"),
}


@pytest.mark.parametrize("fault", REPORTS)
def test_a_planted_fault_is_reported_and_the_emulator_works_afterwards(fault):
    family, right, wrong, report = REPORTS[fault]
    with pytest.raises(KernelFault, match=report):
        check_planted(family, right, wrong)
    check_planted(family, "lesser", "lesser")


def test_a_pair_must_be_aligned_as_a_whole():
    backend = PlantingDevice("settled(a +", "settled((element*)((char*)a + 8) +")
    kernel = first_guess(Direct, make_problem((5, 5, 5), "complex128"), backend.target)
    with pytest.raises(KernelFault, match="16 bytes is misaligned"):
        check(backend, kernel)


def test_the_seed_changes_the_order_of_atomic_adds():
    backends = [EmulatedDevice(seed=seed) for seed in (1, 1, 2)]
    problem = make_problem((5, 5, 5), deterministic=False)
    kernel, case = first_guess(Direct, problem, backends[0].target), make_case(problem, (200,))
    first, again, other = (multiply(backend, kernel, *case).tobytes() for backend in backends)
    assert first == again != other


def test_memory_is_valid_only_while_its_array_lives():
    backend = EmulatedDevice()
    array = backend.empty((4,), np.float64)
    assert np.isnan(get(backend, array)).all()
    array.owner = None
    with backend.queue() as queue, pytest.raises(KernelFault, match="outside every array"):
        queue.clear(array)


PROBE = """
extern "C" __global__ void probe(ARGUMENTS) {
  double* mine = registers + 9 * threadIdx.x;
  mma_8x8x4(mine[3], mine[4], mine[0], mine[2]);
  if_paired(mma_16x8x4(mine[5], mine[6], mine[7], mine[8], mine[0], mine[1], mine[2]));
}
"""


def run_probe(backend, registers):
    """Give each lane a row of `registers`: a0, a1, b, two sums for 8 rows, and four for 16."""
    target = backend.target
    kernel = first_guess(Direct, make_problem((8, 8, 4)), target)
    primitives = PRIMITIVES.search(render_kernel(kernel).text)[0]
    paired = f"#define if_paired(call) {'call' if target.capability >= 90 else ''}"
    source = raw_source(
        "probe", "double* registers", f"{primitives}\n{paired}\n{PROBE}", target.warp
    )
    on_device = backend.upload(registers)
    with backend.queue() as queue:
        queue.launch(source, 1, registers=on_device)
    return get(backend, on_device)


@pytest.fixture
def registers():
    """Whole numbers, so that every sum is exact in any order."""
    return np.random.default_rng(0).integers(-1000, 1000, (32, 9)).astype(np.float64)


def test_mma_has_the_layout_that_the_ptx_manual_gives(registers):
    upper, lower, b_transposed = (registers[:, column].reshape(8, 4) for column in range(3))
    products = [(a @ b_transposed.T).reshape(32, 2) for a in (upper, upper, lower)]
    found = run_probe(EmulatedDevice("sm_90"), registers)
    np.testing.assert_array_equal(found[:, 3:], registers[:, 3:] + np.hstack(products))


@pytest.mark.gpu
def test_mma_has_the_layout_of_a_real_card(cuda, registers):
    if not cuda.target.has_tensor_cores:
        pytest.skip(f"{cuda.target.arch} has no float64 tensor cores")
    emulated = run_probe(EmulatedDevice(cuda.target.arch), registers)
    np.testing.assert_array_equal(run_probe(cuda, registers), emulated)
