"""What `"method": "spectre"` means to vLLM, and what it cannot be combined with."""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from spectre.errors import SetupError
from spectre.integrations.options import settings_from
from spectre.integrations.versions import check_version
from spectre.integrations.vllm import METHOD
from spectre.settings import Settings

WORKER = f"{__package__}.worker.Worker"


def settings_of(spec: Any) -> Settings:
    if spec is None or spec.custom_method != METHOD:
        raise SetupError(
            f'Spectre\'s scheduler needs --speculative-config with "method": "{METHOD}"'
        )
    if spec.num_speculative_tokens is None:
        raise SetupError('Spectre needs "num_speculative_tokens" in --speculative-config')
    model = spec.target_model_config.model
    return settings_from(spec.speculator_options or {}, model, spec.num_speculative_tokens)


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
        settings_of(spec)
        parallel = spec.target_parallel_config
        if parallel.pipeline_parallel_size > 1:
            raise SetupError(
                "Spectre cannot draft with pipeline parallelism: vLLM schedules a step before it "
                "has the last one's tokens. Use --tensor-parallel-size, which can span nodes"
            )
        if parallel.worker_cls not in ("auto", WORKER):
            raise SetupError("Spectre brings a worker class of its own: leave out --worker-cls")
        parallel.worker_cls = WORKER
