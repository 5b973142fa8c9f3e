"""What the plugin sets in vLLM's configuration, and what `"method": "spectre"` means there."""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from spectre.errors import SetupError
from spectre.integrations.options import settings_from
from spectre.integrations.versions import check_version
from spectre.integrations.vllm import METHOD, OPTIONS_VARIABLE, WORKER
from spectre.integrations.vllm.depths import HEAD_DEPTH, in_lockstep, is_recurrent
from spectre.integrations.vllm.fields import pass_predictions_on
from spectre.integrations.vllm.graphs import leave_room_for_drafts
from spectre.settings import AUTO_DEPTH, Settings
from spectre.speculation.arrays import MAX_DRAFTS

# The default depth where each draft that is declared has a price even when it is not used.
SHALLOW_DEPTH = 3
# vLLM's table from batch sizes to drafts. This one has it capture the graphs that it would for
# plain decoding, and plan no drafts of its own.
NO_PLANNED_DRAFTS = [(1, 1, 0)]


def settings_of(spec: Any) -> Settings:
    if spec is None or spec.target_parallel_config.worker_cls != WORKER:
        raise SetupError(
            f"Spectre's scheduler needs its options: set {OPTIONS_VARIABLE}, "
            f'or give --speculative-config "method": "{METHOD}"'
        )
    options, depth = spec.speculator_options or {}, spec.num_speculative_tokens
    if spec.custom_method != METHOD:  # vLLM's depth is then the head's, if that is deeper
        options = {name: value for name, value in options.items() if name != HEAD_DEPTH}
        given = options.pop("num_speculative_tokens")
        # With room for the longest copy, Spectre's own defaults hold.
        depth = given if depth >= MAX_DRAFTS else min(depth, given or AUTO_DEPTH)
    return settings_from(options, spec.target_model_config.model, depth)


def take_over(spec: Any) -> None:
    """Puts the plugin's workers in place of vLLM's, and leaves each step's depth to the plugin."""
    parallel = spec.target_parallel_config
    if parallel.worker_cls not in ("auto", WORKER):
        raise SetupError("Spectre brings a worker class of its own: leave out --worker-cls")
    parallel.worker_cls = WORKER
    pass_predictions_on()
    leave_room_for_drafts()
    spec.num_speculative_tokens_per_batch_size = list(NO_PLANNED_DRAFTS)


class Config(SpeculatorConfig):
    speculator_class = f"{__package__}.worker.NoProposals"
    supported_options = frozenset({"speculator_options"})

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return METHOD

    @classmethod
    def configure(cls, spec: Any) -> None:
        check_version("vllm")
        super().configure(spec)
        spec.model = spec.model or METHOD
        take_over(spec)
        depth = settings_of(spec).depth
        if spec.num_speculative_tokens is None:
            # Replicas that step together ignore NO_PLANNED_DRAFTS, and then the deeper the drafts,
            # the fewer requests a graph holds.
            shallow = is_recurrent(spec) or in_lockstep(spec)
            spec.num_speculative_tokens = min(depth, SHALLOW_DEPTH) if shallow else depth
