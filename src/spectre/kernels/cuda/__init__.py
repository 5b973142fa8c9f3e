"""The operations on a GPU, as Triton kernels."""
