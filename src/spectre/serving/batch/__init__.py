"""Batches with no server, for `spectre.LLM` and `spectre run-batch`."""
