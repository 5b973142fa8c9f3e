"""Small random models, a byte tokenizer, and transformers' answers to compare with."""

import copy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from spectre.models.checkpoint import Checkpoint

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
EOS = 256
VOCAB = 264  # padded past the tokenizer's 257 ids
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_tokenizer(swap=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    if swap:
        alphabet[swap[0]], alphabet[swap[1]] = alphabet[swap[1]], alphabet[swap[0]]
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=TEMPLATE
    )


EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 16,
    "sliding_window": 20,
    "pad_token_id": VOCAB - 1,
}
GEMMA4 = GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 5.0}
# What these kinds need to be small too.
SMALL_PARTS = {
    "qwen3_moe": EXPERTS | {"head_dim": 16, "norm_topk_prob": True},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 32},
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 24},
    "gemma4_text": GEMMA4 | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCAB},
    "gemma4_unified_text": GEMMA4,
}


def random_model(kind="llama", seed=0, **changes):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.25,  # large enough that context decides the next token
        "bos_token_id": None,
        "eos_token_id": EOS,
        "tie_word_embeddings": False,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **settings | SMALL_PARTS.get(kind, {}) | changes)
    return made_uneven(AutoModelForCausalLM.from_config(config))


@torch.no_grad()
def made_uneven(model):
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):  # as it starts, a delta net forgets all within a few tokens
            weight.uniform_(-6, 0)
        # Norms start as ones and biases as zeros, which hides mistakes.
        elif weight.ndim == 1 and weight.is_floating_point():
            weight += 0.2 * torch.randn_like(weight)
    return model.eval()


def blurred(model, amount=0.02):
    """A drafter that agrees with `model` most of the time."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in other.parameters():
            weight += amount * torch.randn(weight.shape, generator=generator) * weight.std()
    return other


def checkpoint_of(model, name="tiny", eos=(EOS,), tokenizer=None):
    tensors = model.state_dict().items
    return Checkpoint(name, model.config, tokenizer or _shared_tokenizer(), frozenset(eos), tensors)


@cache
def _shared_tokenizer():
    return byte_tokenizer()


def save(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or _shared_tokenizer()).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def greedy_answer(model, prompt, count):
    """transformers' own decoding, with no end-of-text."""
    settings = GenerationConfig(
        max_new_tokens=count, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    inputs = torch.tensor([prompt])
    out = model.generate(inputs, settings, attention_mask=torch.ones_like(inputs))
    return out[0, len(prompt) :].tolist()


def random_prompt(rng, length):
    return [rng.randrange(256) for _ in range(length)]
