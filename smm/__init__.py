"""Batched small-matrix multiplication through generated GPU and CPU kernels."""
