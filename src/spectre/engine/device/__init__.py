"""Runs a step on a CPU or a GPU."""
