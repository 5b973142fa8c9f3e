"""The sources of drafts. `proposer.py` has the seam that they share."""
