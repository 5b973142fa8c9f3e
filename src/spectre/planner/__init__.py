"""Predicts a fleet from a profile, by running real engines on a simulated clock."""
