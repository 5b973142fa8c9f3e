"""Benchmarks with synthetic weights on a GPU."""
