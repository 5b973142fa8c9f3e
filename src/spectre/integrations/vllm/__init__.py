"""vLLM as a target.

Its scheduler owns the link, because only a scheduler can give each step its own number of drafts.
vLLM's own speculator, if the operator has one, is one more proposer. Otherwise a speculator that
proposes nothing takes its place.
"""

import os
import sys

METHOD = "spectre"
SCHEDULER = f"{__name__}.scheduler.Scheduler"
WORKER = f"{__name__}.worker.Worker"
OPTIONS_VARIABLE = "SPECTRE_VLLM_OPTIONS"


def register() -> None:
    """Runs in every vLLM process. Unless the plugin is asked for, it only names a class."""
    joins = OPTIONS_VARIABLE in os.environ
    if joins or any(SCHEDULER in argument for argument in sys.argv):
        from spectre.integrations.versions import check_version

        check_version("vllm")  # another release may fail before it loads that class
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError:
        return
    register_speculative_method(METHOD, f"{__name__}.config.Config")
    if joins:
        from spectre.integrations.vllm.joining import join_when_configured

        join_when_configured()
