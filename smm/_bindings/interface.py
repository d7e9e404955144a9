"""The one declaration of the bindings. The header, the module and the glue all follow from it.

Each function here is `smm_matrix_NAME` in C and in Fortran, and its docstring is its comment
there. Compiled programs rely on every parameter and number, so a release may only add functions,
statuses and switches.
"""

import ctypes
from collections.abc import Callable
from typing import Annotated, Any

from smm import linalg
from smm._bindings import blocks, kinds
from smm._bindings.declaration import Function
from smm._bindings.handles import HandleError, Slot
from smm._core.errors import CompileError, DeviceError, SmmValueError
from smm._devices import registry
from smm._distributed.communicator import communicator_of
from smm._distributed.matrix import DistributedMatrix
from smm._distributed.placing import own_device
from smm._library.interface import TYPES, Status
from smm._matrix import functions, products

VERSION = 1
"""Of the binary interface. It is the shared library's version, and marks a project's folder."""

STATUSES: dict[Status, tuple[type[BaseException], ...]] = {
    Status("OK", 0, "success"): (),
    Status("BAD_HANDLE", -101, "a handle is empty or stale"): (HandleError,),
    Status("BAD_ARGUMENT", -102, "an argument is wrong, or a matrix does not suit a solver"): (
        ValueError, TypeError, IndexError,
    ),
    Status("NO_MEMORY", -103, "the host or the GPU is out of memory"): (MemoryError,),
    Status("NO_PYTHON", -104, "Python or smm is missing, or cannot start"): (),
    Status("COMPILE_ERROR", -105, "a compiler is missing, or refused a kernel"): (CompileError,),
    Status("DEVICE_ERROR", -106, "a device is missing, or has failed"): (DeviceError,),
    Status("FAILED", -107, "any other failure"): (BaseException,),
}  # fmt: skip
"""With the errors that they stand for. The first that fits counts."""

FUNCTIONS: dict[str, Function] = {}

Matrix = Annotated[Any, kinds.Matrix()]
Result = Annotated[Slot, kinds.Result()]
Real = Annotated[float, kinds.Real()]
Factor = Annotated[complex, kinds.Factor()]
Letter = Annotated[str, kinds.Letter()]
Switch = Annotated[bool, kinds.Switch()]
GivenReal = Annotated[Any, kinds.Output("double", "real(c_double)", ctypes.c_double)]
ImaginaryPart = Annotated[Any, kinds.ImaginaryPart("double", "real(c_double)", ctypes.c_double)]
GivenInt = Annotated[Any, kinds.Output("int", "integer(c_int)", ctypes.c_int)]
GivenLong = Annotated[Any, kinds.Output("int64_t", "integer(c_int64_t)", ctypes.c_int64)]


def exported(run: Callable[..., None]) -> Function:
    function = Function(run)
    return FUNCTIONS.setdefault(function.name, function)


@exported
def from_blocks(
    a: Result,
    row_sizes: Annotated[Any, kinds.Integers("block_rows")],
    col_sizes: Annotated[Any, kinds.Integers("block_cols")],
    indptr: Annotated[Any, kinds.Integers("block_rows", more=1)],
    indices: Annotated[Any, kinds.Integers("blocks")],
    data: Annotated[Any, kinds.Elements()],
    device: Annotated[str | None, kinds.Word()] = None,
    comm: Annotated[Any, kinds.Comm()] = None,
    owners: Annotated[Any, kinds.Integers("block_rows")] = None,
    column_major: Switch = True,
    one_based: Switch = True,
    on_device: Switch = False,
) -> None:
    """Copy block CSR into a. indptr has one value more than row_sizes, and data has the blocks end
    to end, in the order of indices. device is "cpu", "cuda", "hip" or such as "cuda:1". With comm,
    each rank passes all sizes and its own blocks, in any rows, and owners may name the rank that
    is to hold each block row.
    """
    if comm is None and owners is not None:
        raise SmmValueError("owners is given without comm; pass both")
    if owners is not None:
        blocks.check_range("owners", owners, 0, comm.size - 1, int(one_based))
    if comm is not None and not (on_device and data.nbytes):
        device = own_device(communicator_of(comm), device).name
    csr = row_sizes, col_sizes, indptr, indices, data
    matrix: Any = blocks.built(*csr, device, int(one_based), column_major=column_major)
    if comm is not None:
        matrix = DistributedMatrix.from_local(matrix, comm, owners=owners, device=matrix.device)
    if on_device:
        registry.synchronize()
    a.put(matrix)


@exported
def info(
    a: Matrix,
    type: GivenInt = None,
    block_rows: GivenInt = None,
    block_cols: GivenInt = None,
    blocks: GivenInt = None,
    elements: GivenLong = None,
    gpu: GivenInt = None,
    ranks: GivenInt = None,
) -> None:
    """Describe a. Over MPI, blocks and elements are this rank's. gpu is the number of the GPU that
    holds it, or -1 for the CPU. ranks is the size of its communicator, or 1 if it has none.
    """
    pattern = a._values.pattern
    type.value = [each.dtype for each in TYPES].index(a.dtype.name)
    block_rows.value, block_cols.value = len(pattern.rows), len(pattern.columns)
    blocks.value, elements.value = len(pattern), pattern.elements
    gpu.value = int(a.device.partition(":")[2] or -1)
    ranks.value = a._ranks.size if isinstance(a, DistributedMatrix) else 1


@exported
def sizes(
    a: Matrix,
    row_sizes: Annotated[Any, kinds.Integers("block_rows", intent="inout")],
    col_sizes: Annotated[Any, kinds.Integers("block_cols", intent="inout")],
    owners: Annotated[Any, kinds.Integers("block_rows", intent="inout")] = None,
) -> None:
    """The block sizes of a, and the rank that holds each block row."""
    room, needed = (len(row_sizes), len(col_sizes)), (len(a.row_sizes), len(a.col_sizes))
    if room != needed:
        raise SmmValueError(f"row_sizes and col_sizes have {room} values; a has {needed} sizes")
    row_sizes[:], col_sizes[:] = a.row_sizes, a.col_sizes
    if owners is not None:
        owners[:] = a.owners if isinstance(a, DistributedMatrix) else 0


@exported
def to_blocks(
    a: Matrix,
    indptr: Annotated[Any, kinds.Integers("block_rows", more=1, intent="inout")],
    indices: Annotated[Any, kinds.Integers("blocks", intent="inout")],
    data: Annotated[Any, kinds.Elements(intent="inout")],
    column_major: Switch = True,
    one_based: Switch = True,
    on_device: Switch = False,
) -> None:
    """Copy a to the front of the arrays, as block CSR with sorted columns. Over MPI, the rows that
    other ranks hold are empty.
    """
    own = a.local if isinstance(a, DistributedMatrix) else a
    blocks.read_back(own, indptr, indices, data, int(one_based), column_major=column_major)
    if on_device:
        registry.synchronize()


@exported
def free(a: Result) -> None:
    """Release the matrix, if a holds one, and leave a empty."""
    a.clear()


@exported
def copy(a: Matrix, c: Result) -> None:
    """c = a. It costs nothing."""
    c.put(a.copy())


@exported
def identity(a: Matrix, c: Result) -> None:
    """c = the identity, with the block sizes, the type and the place of a."""
    c.put(a.identity_like())


@exported
def multiply(
    a: Matrix,
    b: Matrix,
    c: Result,
    alpha: Factor = 1,
    beta: Factor = 0,
    op_a: Letter = "N",
    op_b: Letter = "N",
    eps: Real = 0,
    keep_pattern: Switch = False,
    hermitian: Switch = False,
) -> None:
    """c = alpha op_a(a) op_b(b) + beta c, where an op is N, T or C. Small products and blocks are
    left out, so that each block is within 2 eps. With keep_pattern, exactly the blocks that c has
    are computed. hermitian is your word that the result is Hermitian; one triangle is summed.
    """
    out = c.get().copy() if beta or keep_pattern else None
    product = products.matmul(
        a, b, alpha=alpha, beta=beta, out=out, op_a=op_a, op_b=op_b, eps=eps,
        keep_pattern=keep_pattern, hermitian=hermitian,
    )  # fmt: skip
    c.put(product)


@exported
def add(a: Matrix, b: Matrix, c: Result, alpha: Factor = 1, beta: Factor = 1) -> None:
    """c = alpha a + beta b. A complex factor makes the sum of real matrices complex."""
    c.put(functions.add(a, b, alpha=alpha, beta=beta))


@exported
def scale(a: Matrix, c: Result, alpha: Factor) -> None:
    """c = alpha a. A complex alpha makes a real matrix complex."""
    c.put(a * alpha)


@exported
def transpose(a: Matrix, c: Result, conjugate: Switch = False) -> None:
    """c = the transpose of a, or its conjugate transpose."""
    c.put(a.H if conjugate else a.T)


@exported
def filter_(a: Matrix, c: Result, eps: Real) -> None:
    """c = a without the blocks whose norm is below eps."""
    c.put(a.filter(eps))


@exported
def restrict(a: Matrix, pattern: Matrix, c: Result) -> None:
    """c = the values of a in exactly the blocks of pattern, with zeros where a has none."""
    c.put(a.restrict(pattern))


@exported
def trace(a: Matrix, trace: GivenReal, imaginary: ImaginaryPart = None) -> None:
    """The sum of the diagonal. Complex matrices need imaginary, for its imaginary part."""
    _give_parts(a.trace(), trace, imaginary)


@exported
def dot(a: Matrix, b: Matrix, dot: GivenReal, imaginary: ImaginaryPart = None) -> None:
    """The sum of conj(a) b over all elements. Complex matrices need imaginary, as for the trace."""
    _give_parts(functions.vdot(a, b), dot, imaginary)


def _give_parts(total: complex, real: Any, imaginary: Any) -> None:
    """The type decides and not the value, so that rounding cannot make a program fail."""
    if imaginary is not None:
        imaginary.value = total.imag
    elif isinstance(total, complex):
        raise SmmValueError("a is complex; pass imaginary too, for the imaginary part")
    real.value = total.real


@exported
def norm(a: Matrix, norm: GivenReal) -> None:
    """The Frobenius norm."""
    norm.value = a.norm()


@exported
def gershgorin(a: Matrix, low: GivenReal, high: GivenReal) -> None:
    """Bounds on the real parts of the eigenvalues."""
    low.value, high.value = a.gershgorin()


@exported
def density(
    h: Matrix,
    density: Result,
    n_occupied: Real,
    eps: Real,
    s: Matrix = None,
    inverse_sqrt: Matrix = None,
    temperature: Real = 0,
    band_energy: GivenReal = None,
    chemical_potential: GivenReal = None,
    iterations: GivenInt = None,
) -> None:
    """The density matrix of h c = e s c, with n_occupied doubly occupied orbitals. Without s, the
    basis is orthonormal. inverse_sqrt is that of s, if it is at hand, and temperature is kT.
    """
    found = linalg.density_matrix(
        h, s, n_occupied=n_occupied, eps=eps, temperature=temperature, inverse_sqrt=inverse_sqrt
    )
    density.put(found.density)
    band_energy.value, chemical_potential.value = found.band_energy, found.chemical_potential
    iterations.value = found.iterations


@exported
def inverse(a: Matrix, c: Result, eps: Real) -> None:
    """c = a^(-1), for a positive definite a."""
    c.put(linalg.inverse(a, eps=eps))


@exported
def sqrt(a: Matrix, c: Result, eps: Real) -> None:
    """c = a^(1/2), for a positive definite a."""
    c.put(linalg.sqrt(a, eps=eps))


@exported
def inverse_sqrt(a: Matrix, c: Result, eps: Real) -> None:
    """c = a^(-1/2), for a positive definite a."""
    c.put(linalg.inverse_sqrt(a, eps=eps))


@exported
def sign(a: Matrix, c: Result, eps: Real) -> None:
    """c = a with each eigenvalue replaced by its sign, for a Hermitian a with a gap around 0."""
    c.put(linalg.sign(a, eps=eps))


@exported
def function(a: Matrix, c: Result, f: Annotated[Any, kinds.RealFunction()], eps: Real) -> None:
    """c = f(a), for a Hermitian a, and an f that is smooth over its eigenvalues."""
    c.put(linalg.matrix_function(a, f, eps=eps))


@exported
def synchronize() -> None:
    """Wait for the GPUs, as before reading a clock. No result needs it."""
    registry.synchronize()
