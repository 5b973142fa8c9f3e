"""Draft heads: small networks that draft from the target's hidden states. Each kind is one file.

`saved.py` finds out a checkpoint's kind, and imports no torch.
"""
