"""The decoder of Llama, Mistral, Qwen2 and Qwen3. Prefill, decoding and verifying are one pass."""

import torch
from torch import Tensor

from spectre.kernels import Memory, Ops, ops_for
from spectre.kernels.layout import Batch
from spectre.models.checkpoint import Checkpoint
from spectre.models.weights import dimensions_of, load_weights


class Model:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.config = checkpoint.config
        self.size = dimensions_of(checkpoint.config)
        self.device, self.dtype = device, dtype
        self.weights = load_weights(checkpoint.config, checkpoint.tensors(), device, dtype)
        self.ops: Ops = ops_for(self.size, device, dtype)
        for layer in self.weights.layers:
            for linear in (layer.qkv, layer.out, layer.gate_up, layer.down):
                self.ops.prepare(linear)
        self.ops.prepare(self.weights.head)

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.size.layers * self.size.kv_heads * self.size.head * self.dtype.itemsize

    def forward(self, batch: Batch, memory: Memory) -> Tensor:
        ops, attend = self.ops, self.ops.attention(batch, memory)
        x = ops.embed(self.weights.embedding, batch, memory.tables)
        for layer, cache in zip(self.weights.layers, memory.caches, strict=True):
            qkv = ops.norm_linear(x, layer.attention_norm, layer.qkv)
            x = ops.add_linear(x, attend(qkv, layer, cache), layer.out)
            gated = ops.norm_gate(x, layer.mlp_norm, layer.gate_up)
            x = ops.add_linear(x, gated, layer.down)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.ops.norm_linear(x, self.weights.norm, self.weights.head)
