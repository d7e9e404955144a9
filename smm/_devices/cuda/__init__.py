"""The CUDA back end. Only this package imports PyCUDA."""
