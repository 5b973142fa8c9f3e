import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from spectre.serving.generation.text import MAX_HELD, Detokenizer, Stopper
from tests.support.models import EOS, byte_tokenizer

BYTES = byte_tokenizer().backend_tokenizer


def sentencepiece():
    """As Llama 2 and Mistral decode: a leading space is dropped, and rare text comes as bytes."""
    words = ["▁a", "b", "▁"] + [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer = Tokenizer(models.BPE({w: i for i, w in enumerate(words)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def stream(tokenizer, tokens, prompt=()):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def test_a_byte_a_token_gives_whole_characters():
    text = "žluťoučký 🌍"
    assert [piece for piece in stream(BYTES, BYTES.encode(text).ids) if piece] == list(text)


def test_tokens_that_never_form_utf8_move_on_in_linear_time():
    decoded = []

    class Counting:
        encode = BYTES.encode

        def decode(self, tokens, **options):
            decoded.append(len(tokens))
            return BYTES.decode(tokens, **options)

    pieces = stream(Counting(), BYTES.encode("é").ids[:1] * 2000)
    assert "".join(pieces) == "\ufffd" * 2000
    assert all(any(pieces[at : at + MAX_HELD]) for at in range(1900))
    assert max(decoded) <= 2 * MAX_HELD


broken = st.sampled_from(
    [BYTES.encode(c).ids[:n] for c in "é€🌍" for n in (1, 2, 3, 4)] + [[EOS], [263]]
)


@given(st.lists(broken | broken.map(lambda ids: ids * 9) | st.lists(st.integers(0, 255))))
def test_the_stream_is_the_whole_decoding(parts):
    tokens = [token for part in parts for token in part]
    assert "".join(stream(BYTES, tokens)) == BYTES.decode(tokens)


@given(
    st.lists(st.sampled_from([[0], [1], [2], [259], *([3 + b for b in c.encode()] for c in "é🌍")]))
)
def test_spaces_and_byte_fallback_survive(parts):
    tokenizer, tokens = sentencepiece(), [token for part in parts for token in part]
    assert "".join(stream(tokenizer, tokens)) == tokenizer.decode(tokens)
    assert "b" + "".join(stream(tokenizer, tokens, prompt=[1])) == tokenizer.decode([1, *tokens])


@pytest.mark.parametrize(
    ("pieces", "shown", "stopped"),
    [
        (["one E", "N", "D two"], ["one ", "", ""], True),
        (["one E", "N", "E", "ND"], ["one ", "", "EN", ""], True),
        (["a\n", "b"], ["a", "\nb"], False),
        (["x\n\nEND"], ["x"], True),
    ],
)
def test_no_part_of_a_stop_string_is_shown(pieces, shown, stopped):
    stopper = Stopper(["END", "\n\n"])
    assert ([stopper.add(piece) for piece in pieces], stopper.stopped) == (shown, stopped)
