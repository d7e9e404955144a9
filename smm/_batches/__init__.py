"""Plain batches of matrices, as `numpy.matmul` takes them."""
