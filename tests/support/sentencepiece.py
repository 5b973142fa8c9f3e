"""A tiny vocabulary that works as those of Llama 2 and Mistral do."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast


def sentencepiece_tokenizer():
    """It adds <s> and a space before a text, and writes all but `a` and `b` as bytes."""
    pieces = ["▁", "a", "b", "▁a"] + [f"<0x{byte:02X}>" for byte in range(256)]
    ids = {piece: token for token, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(ids, [("▁", "a")], byte_fallback=True))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 260)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
