"""Attention on CUDA: its kernels, and what launches them."""
