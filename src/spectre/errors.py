"""Errors whose text is written for the person who runs Spectre."""


class SetupError(Exception):
    """A setting, model, address or key cannot be used. Shown without a traceback."""
