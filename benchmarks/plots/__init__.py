"""Draws the plots of the docs."""
