"""EAGLE-3: one layer, that attends over a token's embedding and a state side by side."""

import torch
from torch import Tensor

from spectre.kernels import Ops
from spectre.kernels.weights import Attention, Dimensions
from spectre.models.families import layers
from spectre.models.families.llama import Llama
from spectre.models.families.network import Needs, Step
from spectre.models.heads.head import Head, KeysAndValues, Target, following_tokens
from spectre.models.heads.saved import SavedHead
from spectre.models.weights import Weights


class Eagle3(Head):
    kind = "EAGLE-3"

    @staticmethod
    def dimensions(saved: SavedHead) -> Dimensions:
        return Llama.dimensions(saved.config)

    def __init__(self, saved: SavedHead, weights: Weights, needs: Needs, target: Target) -> None:
        super().__init__(saved, weights, needs, target)
        config, options, again = saved.config, saved.options, weights.copy()
        self.state_size = hidden = config.hidden_size
        self._norms_residual = options["norm_before_residual"]
        self._norms_output = options.get("norm_output")

        count, each = len(saved.layers), target.size.hidden
        self._fc = weights.linear([("fc", hidden)], count * each)
        self._joint_norm = None
        if options.get("norm_before_fc"):
            self._joint_norm = weights.norm("input_norm", count * each)
        apart = range(count * bool(options.get("fc_norm")))
        self._own_norms = [weights.norm(f"fc_norm.{index}", each) for index in apart]

        name = "midlayer" if weights.find("midlayer.hidden_norm.weight") else "model.layers.0"
        self._token_norm, self._state_norm, self._mlp_norm = (
            weights.norm(f"{name}.{part}", hidden)
            for part in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        self._mlp = layers.load_mlp(weights, f"{name}.mlp", hidden, config.intermediate_size)
        name, [heads] = f"{name}.self_attn", self.dimensions(saved).heads
        normed = weights.find(f"{name}.q_norm.weight")
        qk_norm = layers.load_qk_norm(weights, name, heads) if normed else None
        attention = Attention(heads, qk_norm, needs.cache(heads), needs.rotary(heads, None))
        biased = config.attention_bias
        self._attention = layers.load_attention(
            weights, name, attention, hidden, inputs=2 * hidden, qkv_bias=biased, out_bias=biased
        )
        self._kv = KeysAndValues.load(again, name, attention, 2 * hidden)
        self._norm = weights.norm("model.norm", hidden)
        self._embedding = self._load_embedding(saved, weights)
        self._load_output(saved, weights)

    def _inputs(self, ops: Ops, tokens: Tensor, normed_states: Tensor) -> Tensor:
        embedded = ops.norm(self._embedding.index_select(0, tokens), self._token_norm)
        return torch.cat([embedded, normed_states], dim=1)

    def absorb(self, step: Step, tapped: Tensor) -> Tensor:
        ops = step.ops
        if self._joint_norm is not None:
            tapped = ops.norm(tapped, self._joint_norm)
        if self._own_norms:
            parts = zip(tapped.chunk(len(self.layers), dim=1), self._own_norms, strict=True)
            tapped = torch.cat([ops.norm(part.contiguous(), norm) for part, norm in parts], dim=1)
        states = ops.linear(tapped, self._fc)
        inputs = self._inputs(ops, following_tokens(step), ops.norm(states, self._state_norm))
        step.attend(ops.linear(inputs, self._kv.linear), self._kv.attention)
        return states

    def forward(self, step: Step, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        ops, (qkv, attention, out) = step.ops, self._attention
        normed = ops.norm(states, self._state_norm)
        mixed = step.attend(ops.linear(self._inputs(ops, tokens, normed), qkv), attention)
        x = ops.add_linear(normed if self._norms_residual else states, mixed, out)
        x = ops.add_mlp(x, self._mlp_norm, self._mlp)
        normed = ops.norm(x, self._norm)
        return self._logits(normed), normed if self._norms_output else x
