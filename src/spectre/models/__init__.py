"""Checkpoints, and the models that Spectre's own engine runs."""
