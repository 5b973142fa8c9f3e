"""What `"method": "spectre"` means to vLLM, and what it cannot be combined with."""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from spectre.errors import SetupError
from spectre.integrations.options import settings_from
from spectre.integrations.versions import check_version
from spectre.integrations.vllm import METHOD
from spectre.integrations.vllm.fields import pass_predictions_on
from spectre.integrations.vllm.graphs import leave_room_for_drafts
from spectre.settings import Settings

WORKER = f"{__package__}.worker.Worker"
# The default depth where each draft that is declared has a price even when it is not used.
SHALLOW_DEPTH = 3
# vLLM's table from batch sizes to drafts. This one has it capture the graphs that it would for
# plain decoding, and plan no drafts of its own.
NO_PLANNED_DRAFTS = [(1, 1, 0)]


def settings_of(spec: Any) -> Settings:
    if spec is None or spec.custom_method != METHOD:
        raise SetupError(
            f'Spectre\'s scheduler needs --speculative-config with "method": "{METHOD}"'
        )
    model = spec.target_model_config.model
    return settings_from(spec.speculator_options or {}, model, spec.num_speculative_tokens)


def _default_depth(spec: Any) -> int:
    model, depth = spec.target_model_config, settings_of(spec).depth
    # vLLM keeps a recurrent state for each declared draft of each request.
    recurrent = model.is_hybrid or model.is_attention_free
    # Replicas that step together ignore NO_PLANNED_DRAFTS, and then the deeper the drafts, the
    # fewer requests a graph holds.
    in_lockstep = model.is_moe and spec.target_parallel_config.data_parallel_size > 1
    return min(depth, SHALLOW_DEPTH) if recurrent or in_lockstep else depth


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
        if spec.num_speculative_tokens is None:
            spec.num_speculative_tokens = _default_depth(spec)
        settings_of(spec)
        pass_predictions_on()
        leave_room_for_drafts()
        spec.num_speculative_tokens_per_batch_size = list(NO_PLANNED_DRAFTS)
        parallel = spec.target_parallel_config
        if parallel.worker_cls not in ("auto", WORKER):
            raise SetupError("Spectre brings a worker class of its own: leave out --worker-cls")
        parallel.worker_cls = WORKER
