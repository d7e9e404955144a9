"""Block-sparse matrices whose block rows are spread over the ranks of an MPI communicator.

Importing this module does not start MPI. docs/distributed.md is its manual.
"""

from smm._distributed.matrix import DistributedMatrix
from smm._distributed.placing import local_device

__all__ = ["DistributedMatrix", "local_device"]
