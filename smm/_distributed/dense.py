"""A distributed matrix times a dense array. Every rank has the whole array and result."""

from smm._core.arrays import Array
from smm._devices.device import Queue
from smm._distributed.calls import check_same_everywhere
from smm._distributed.communicator import Communicator
from smm._sparse.values import Values
from smm._spmm.product import Form, multiply_dense


def multiply_dense_on(
    ranks: Communicator, queue: Queue, a: Values, x: Array, y: Array, form: Form, alpha: complex,
    beta: complex,
) -> None:  # fmt: skip
    """Do as `multiply_dense` does, by adding up the products with all ranks' rows."""
    old = queue.download(y) if beta != 0 else None
    check_same_everywhere(ranks, **{"dense array": queue.download(x), "out": old})
    term, own_beta = queue.empty(y.shape, y.dtype), 0 if ranks.rank else beta
    if own_beta != 0 and y.nbytes:
        queue.copy(term, y)
    multiply_dense(queue, a, x, term, form, alpha, own_beta)
    total = ranks.total(queue.download(term))
    if y.nbytes:
        queue.copy(y, queue.device.upload(total))
