"""One GEMM over a list of tasks of mixed shapes."""
