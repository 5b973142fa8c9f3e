"""Measuring a server under load, and predicting a fleet from what was measured."""
