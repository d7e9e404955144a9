"""The HIP back end, for AMD GPUs. Only this package imports hip-python."""
