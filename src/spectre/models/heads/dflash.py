"""DFlash: a few layers that draft a whole block in one pass, from the last token and masks.

Each layer's KV for the text is made straight from the target's states. That of the block itself is
written past the text's end, and is overwritten when the target gets there.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from spectre.kernels.weights import Attention, Dimensions, Mlp
from spectre.models.families import layers
from spectre.models.families.layers import SelfAttention
from spectre.models.families.llama import Llama
from spectre.models.families.network import Needs, Step
from spectre.models.heads.head import Head, KeysAndValues, Target
from spectre.models.heads.saved import SavedHead
from spectre.models.weights import Weights


class Layer(NamedTuple):
    attention_norm: Tensor
    attention: SelfAttention
    kv: KeysAndValues
    causal: bool  # otherwise each token of a block sees all the others
    mlp_norm: Tensor
    mlp: Mlp


def _slides(saved: SavedHead) -> list[bool]:
    kinds = saved.options.get("layer_types") or [""] * saved.config.num_hidden_layers
    return [kind == "sliding_attention" for kind in kinds]


def _causal(saved: SavedHead) -> list[bool]:
    """Unless the config says, only its sliding layers are."""
    options = saved.options
    stated = [options.get("is_causal"), options.get("causal")]
    if "speculators_model_type" in options:
        stated.append(not options.get("sliding_window_non_causal", True))
    return [next(each for each in [*stated, own] if each is not None) for own in _slides(saved)]


class DFlash(Head):
    kind, in_blocks = "DFlash", True

    @staticmethod
    def dimensions(saved: SavedHead) -> Dimensions:
        size, options, slides = Llama.dimensions(saved.config), saved.options, _slides(saved)
        window = options.get("swa_window_size") or options.get("sliding_window") or 0
        all_slide = options.get("use_swa") and not any(slides)
        windows = [window if own or all_slide else 0 for own in slides]
        return replace(size, heads=tuple(replace(size.heads[0], sliding_window=w) for w in windows))

    def __init__(self, saved: SavedHead, weights: Weights, needs: Needs, target: Target) -> None:
        super().__init__(saved, weights, needs, target)
        config, again = saved.config, weights.copy()
        self.state_size = hidden = config.hidden_size
        self.most_drafts = min(saved.options.get("block_size", 16) - 1, self.most_drafts)
        self._mask_token, biased = saved.options["mask_token_id"], config.attention_bias
        self._fc = weights.linear([("fc", hidden)], len(saved.layers) * target.size.hidden)
        self._state_norm = weights.norm("hidden_norm", hidden)
        self._layers = []
        for index, heads in enumerate(self.dimensions(saved).heads):
            name, own = f"model.layers.{index}", f"model.layers.{index}.self_attn"
            qk_norm = layers.load_qk_norm(weights, own, heads)
            attention = Attention(heads, qk_norm, needs.cache(heads), needs.rotary(heads, None))
            layer = Layer(
                weights.norm(f"{name}.input_layernorm", hidden),
                layers.load_attention(
                    weights, own, attention, hidden, qkv_bias=biased, out_bias=biased
                ),
                KeysAndValues.load(again, own, attention, hidden),
                _causal(saved)[index],
                weights.norm(f"{name}.post_attention_layernorm", hidden),
                layers.load_mlp(weights, f"{name}.mlp", hidden, config.intermediate_size),
            )
            self._layers.append(layer)
        self._norm = weights.norm("model.norm", hidden)
        self._embedding = self._load_embedding(saved, weights)
        self._load_output(saved, weights)

    def absorb(self, step: Step, tapped: Tensor) -> Tensor:
        states = step.ops.norm(step.ops.linear(tapped, self._fc), self._state_norm)
        for linear, attention in (layer.kv for layer in self._layers):
            step.attend(step.ops.linear(states, linear), attention)
        return states

    def forward(self, step: Step, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Only the first token of each block is known, and the others are negative."""
        ops, batch, causal_step = step.ops, step.batch, step
        if any(layer.causal for layer in self._layers):
            causal_step = Step(ops, batch._replace(visible=batch.slot + 1), step.memory)
        x = self._embedding.index_select(0, torch.where(tokens < 0, self._mask_token, tokens))
        for attention_norm, attention, _, causal, mlp_norm, mlp in self._layers:
            mixed = attention.mixed(causal_step if causal else step, x, attention_norm)
            x = ops.add_mlp(ops.add_linear(x, mixed, attention.out), mlp_norm, mlp)
        return self._logits(ops.norm(x, self._norm)), x
