"""Drafts that are copied: from a request's own text, its prediction, or earlier answers."""
