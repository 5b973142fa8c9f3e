"""Speculative decoding with a drafter borrowed over the network."""

__version__ = "0.1.0"
