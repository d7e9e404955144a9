"""The families of stack kernels: their parameters, and the numbers derived from those."""
