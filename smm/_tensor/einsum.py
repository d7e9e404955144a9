"""The public contractions of two tensors, at once or through a plan."""

from typing import Any

from smm._core.checks import check_switch
from smm._core.errors import SmmTypeError, SmmValueError, host_memory
from smm._core.handles import with_handle
from smm._devices.device import Device, Queue
from smm._matrix.block_array import check_same
from smm._matrix.matrix import BlockMatrix
from smm._matrix.products import checked_options, threshold_for
from smm._sparse import flat
from smm._tensor import operations
from smm._tensor.contraction import plan_contraction
from smm._tensor.conversions import from_matrix
from smm._tensor.problem import Method, Operand, Problem
from smm._tensor.structure import Blocks, Mode, Structure
from smm._tensor.subscripts import Subscripts, parse_subscripts
from smm._tensor.tensor import BlockTensor

Tensor = BlockTensor | BlockMatrix


@host_memory()
def einsum(
    subscripts: str,
    A: Tensor,
    B: Tensor,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    out: BlockTensor | None = None,
    eps: float = 0,
    keep_pattern: bool = False,
    conj_a: bool = False,
    conj_b: bool = False,
) -> BlockTensor:
    """Return alpha times the contraction plus `beta * out`, in `out` if that is given.

    The bits are repeatable.

    Args:
        subscripts: As for `numpy.einsum`, such as "awc,cstd->awstd". Each letter must stand in at
            least two of the three tensors, and once in each.
        out, eps, keep_pattern: As for `matmul`.
        conj_a, conj_b: Take that operand's complex conjugate.
    """
    a, b = _checked_pair(A, B)
    problem = _problem(parse_subscripts(subscripts), a, b, conj_a, conj_b)
    alpha, beta, eps, is_kept = checked_options(problem.dtype, alpha, beta, out, eps, keep_pattern)
    if out is not None:
        if not isinstance(out, BlockTensor):
            raise SmmTypeError(f"out has type {type(out).__name__}; pass a BlockTensor")
        _, old = _checked_pair(A, out, "out")
        _check_modes("out", problem.letters, old.structure, problem.modes)
        problem = problem._replace(pattern=old.structure if is_kept else None)
    with a.device.matrix_queue() as queue:
        result = _contracted(queue, problem, a, b, alpha, eps)
        if beta != 0:
            structure, x, y = operations.side_by_side(queue, result, old)
            result = Blocks(a.device, structure, flat.combine(queue, x, 1, y, beta))
        if not is_kept:
            result = operations.filtered(queue, result, eps)
    return BlockTensor(result) if out is None else out._become(BlockTensor(result))


def _contracted(
    queue: Queue, problem: Problem, a: Blocks, b: Blocks, alpha: complex, eps: float
) -> Blocks:
    if alpha == 0:  # Neither operand is read.
        if (structure := problem.pattern) is None:
            structure = Structure.empty(problem.result_modes)
        return Blocks(a.device, structure, queue.zeros(structure.elements, problem.dtype))
    if eps > 0:
        problem = problem._replace(
            a=problem.a._replace(norms=operations.block_norms(queue, a)),
            b=problem.b._replace(norms=operations.block_norms(queue, b)),
            threshold=threshold_for(eps, alpha),
        )
    method = plan_contraction(queue, problem, keep=False)
    return Blocks(a.device, method.result, method(queue, a.data, b.data, alpha))


class EinsumPlan:
    """All of a contraction that does not depend on the values. Get one from `plan_einsum`."""

    def __init__(self, device: Device, problem: Problem, method: Method) -> None:
        self._device, self._problem, self._method = device, problem, method

    def __repr__(self) -> str:
        problem = self._problem
        subscripts = Subscripts(problem.a.letters, problem.b.letters, problem.letters)
        return f"<EinsumPlan {subscripts} for {problem.dtype} on {self._device.name}>"

    def __call__(self, A: Tensor, B: Tensor) -> BlockTensor:
        """Contract any tensors with the planned blocks, dtype and device."""
        (a, b), device, problem = _checked_pair(A, B), self._device, self._problem
        if a.device is not device or a.data.dtype != problem.dtype:
            raise SmmValueError(
                f"A is {A.dtype} on {A.device}, but the plan is for {problem.dtype} on "
                f"{device.name}; plan again"
            )
        for name, given, planned in ("A", a, problem.a), ("B", b, problem.b):
            if not planned.structure.matches(given.structure):
                raise SmmValueError(f"{name} has other blocks or sizes than planned; plan again")
        try:
            with device.matrix_queue() as queue:
                data = self._method(queue, a.data, b.data)
        except MemoryError:
            with host_memory():  # Only here, since entering it takes microseconds.
                raise
        return BlockTensor(Blocks(device, self._method.result, data))

    def __reduce__(self) -> Any:
        raise SmmTypeError(
            "a plan cannot be pickled or copied; call plan_einsum where it is needed"
        )


@host_memory()
def plan_einsum(
    subscripts: str,
    A: Tensor,
    B: Tensor,
    *,
    conj_a: bool = False,
    conj_b: bool = False,
    pattern: Tensor | None = None,
) -> EinsumPlan:
    """Plan `einsum` once for many calls with new values.

    With a `pattern`, the result has exactly the blocks of that tensor, whose values are not read.
    """
    a, b = _checked_pair(A, B)
    problem = _problem(parse_subscripts(subscripts), a, b, conj_a, conj_b)
    if pattern is not None:
        problem = problem._replace(pattern=(wanted := _blocks_of("pattern", pattern).structure))
        _check_modes("pattern", problem.letters, wanted, problem.modes)
    with a.device.matrix_queue() as queue:
        method = plan_contraction(queue, problem, keep=True)
    return with_handle(EinsumPlan(a.device, problem, method), (method.result.elements,))


def _blocks_of(name: str, tensor: Any) -> Blocks:
    if isinstance(tensor, BlockTensor):
        return tensor._blocks
    if isinstance(tensor, BlockMatrix):
        return from_matrix(tensor._values)
    raise SmmTypeError(
        f"{name} has type {type(tensor).__name__}; pass a BlockTensor or a BlockMatrix"
    )


def _checked_pair(A: Any, other: Any, name: str = "B") -> tuple[Blocks, Blocks]:
    x, y = _blocks_of("A", A), _blocks_of(name, other)
    check_same("device", "A", x.device.name, name, y.device.name)
    check_same("dtype", "A", x.data.dtype, name, y.data.dtype)
    return x, y


def _problem(subscripts: Subscripts, a: Blocks, b: Blocks, conj_a: Any, conj_b: Any) -> Problem:
    modes: dict[str, Mode] = {}
    operands, dtype = [], a.data.dtype
    for name, letters, blocks, conj in (
        ("A", subscripts.a, a, conj_a),
        ("B", subscripts.b, b, conj_b),
    ):
        _check_modes(name, letters, blocks.structure, modes)
        conjugates = check_switch(f"conj_{name.lower()}", conj) and dtype.kind == "c"
        operands.append(Operand(letters, blocks.structure, conjugates))
    return Problem(operands[0], operands[1], subscripts.c, modes, dtype)


def _check_modes(name: str, letters: str, structure: Structure, modes: dict[str, Mode]) -> None:
    """Compare a tensor's modes with the known ones of the same letters, and add the new ones."""
    if len(letters) != len(structure.modes):
        raise SmmValueError(
            f"{name} has {len(structure.modes)} modes, but the subscripts give it "
            f"{len(letters)}, {letters!r}; write a letter for each"
        )
    for axis, (letter, mode) in enumerate(zip(letters, structure.modes, strict=True)):
        if not (known := modes.setdefault(letter, mode)).matches(mode):
            known.check_matches(mode, f"the sizes of the mode {letter}", f"{name}.sizes[{axis}]")
