"""Drafts from the drafters at the other end of the link."""
