"""SGLang as a target: its worker for EAGLE and MTP, or else for n-grams, with Spectre's drafts."""

import os
import sys

from spectre.errors import SetupError
from spectre.integrations.versions import check_version

ALGORITHM = "SPECTRE"
OPTIONS_VARIABLE = "SGLANG_SPECTRE_OPTIONS"


def register() -> None:
    """Runs in every SGLang process, asked for or not."""
    named = f"--speculative-algorithm {ALGORITHM}" in " ".join(sys.argv).replace("=", " ")
    if not (named or OPTIONS_VARIABLE in os.environ):
        return
    try:
        check_version("sglang")
    except SetupError as error:
        sys.exit(f"Error: {error}")  # SGLang would log any other exception, and go on
    from spectre.integrations.sglang.algorithm import register_algorithm

    register_algorithm()
