"""The CUDA back end, on NVIDIA's cuda-bindings. Only `pycuda_route` imports PyCUDA."""
