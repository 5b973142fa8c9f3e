"""Benchmarks with planted weights on a GPU."""
