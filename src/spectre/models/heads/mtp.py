"""Qwen3.5's layer for multi-token prediction, which is in the model's own checkpoint."""

from dataclasses import replace

import torch
from torch import Tensor

from spectre.kernels import Ops
from spectre.kernels.weights import Dimensions
from spectre.models.families import layers, qwen3_5
from spectre.models.families.network import Needs, Step
from spectre.models.heads.head import Head, KeysAndValues, Target, following_tokens
from spectre.models.heads.saved import SavedHead
from spectre.models.weights import Weights


class Mtp(Head):
    kind = "MTP"

    @staticmethod
    def dimensions(saved: SavedHead) -> Dimensions:
        whole = qwen3_5.Qwen35.dimensions(saved.config)
        return replace(whole, heads=whole.heads[:1])

    def __init__(self, saved: SavedHead, weights: Weights, needs: Needs, target: Target) -> None:
        super().__init__(saved, weights, needs, target)
        config, name, again = saved.config, "model.layers.0", weights.copy()
        self.state_size = hidden = config.hidden_size
        self._token_norm, self._state_norm, self._attention_norm, self._mlp_norm, self._norm = (
            weights.norm(each, hidden, from_one=True)
            for each in (
                *("pre_fc_norm_embedding", "pre_fc_norm_hidden", f"{name}.input_layernorm"),
                *(f"{name}.post_attention_layernorm", "model.norm"),
            )
        )
        self._fc = weights.linear([("fc", hidden)], 2 * hidden)
        self._attention = qwen3_5.load_attention(config, weights, f"{name}.self_attn", needs)
        self._kv = KeysAndValues.load(again, f"{name}.self_attn", self._attention.attention, hidden)
        self._mlp = qwen3_5.load_mlp(config, weights, f"{name}.mlp")
        # vLLM too runs only the first layer, at every depth.
        weights.discard("model.layers.")

    def _inputs(self, ops: Ops, tokens: Tensor, states: Tensor) -> Tensor:
        embedded = self._target.network.embedding.index_select(0, tokens)
        both = ops.norm(embedded, self._token_norm), ops.norm(states, self._state_norm)
        return ops.linear(torch.cat(both, dim=1), self._fc)

    def absorb(self, step: Step, tapped: Tensor) -> Tensor:
        # It was trained on the state after the target's last norm.
        states = step.ops.norm(tapped, self._target.network.norm)
        x = self._inputs(step.ops, following_tokens(step), states)
        kv = step.ops.norm_linear(x, self._attention_norm, self._kv.linear)
        step.attend(kv, self._kv.attention)
        return states

    def forward(self, step: Step, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        ops, attention = step.ops, self._attention
        x = self._inputs(ops, tokens, states)
        x = ops.add_linear(x, attention.mixed(step, x, self._attention_norm), attention.out)
        x = ops.norm(layers.feed_forward(step, x, self._mlp_norm, self._mlp), self._norm)
        return self._logits(x), x
