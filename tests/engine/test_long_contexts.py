"""Real engines, whose drafter sees only the two ends of a conversation."""

import pytest

from spectre import settings
from spectre.speculation.proposers.remote import compression
from tests.support.families import shuffled
from tests.support.models import checkpoint_of, random_model, random_prompt
from tests.support.rig import Rig

KEPT, HEAD, STRIDE = 256, 64, 128
ANSWER = 60


@pytest.fixture(autouse=True)
def short_texts_count_as_long(monkeypatch):
    """Thousands of tokens would take torch's attention seconds."""
    for module in settings, compression:
        monkeypatch.setattr(module, "SHORT_CONTEXT", KEPT)


class Conversation:
    def __init__(self, kind, folder):
        # With a short sliding window, a drafter that sees the last tokens is perfect.
        model = random_model("mistral", sliding_window=4, vocab_size=257)
        target = drafter = checkpoint_of(model)
        lending = {}
        if kind == "translating":
            other, tokenizer = shuffled(model)
            drafter = checkpoint_of(other, "shuffled", tokenizer=tokenizer)
            target.tokenizer.save_pretrained(folder)
            lending = {"lend_tokenizer": (str(folder),)}
        elif kind == "recurrent":
            drafter = checkpoint_of(random_model("qwen3_5_text", vocab_size=257))
        self.rig = rig = Rig()
        self.drafter = rig.add("drafter", drafter, lend="memory", **lending)
        borrowing = {"drafter": ("drafter",), "policy": "ordinary", "draft_context_keep": str(KEPT)}
        self.target = rig.add("target", target, **borrowing)
        rig.add("plain", target)
        self.rows, launch = [], self.drafter.runner.launch

        def recording(step):
            self.rows += step.rows
            return launch(step)

        self.drafter.runner.launch = recording

    def turn(self, prompt, count=ANSWER, **options):
        """The whole text, and for each session, its cached tokens and its sequence."""
        self.rows.clear()
        [answer] = self.rig.answers([prompt], count, **options)
        assert [answer] == self.rig.answers([prompt], count, on="plain")
        firsts = {row.sequence: row.start for row in reversed(self.rows)}
        return prompt + answer, [(start, each) for each, start in reversed(firsts.items())]


@pytest.mark.parametrize("kind", ["ordinary", "translating", "recurrent"])
def test_the_cut_moves_during_an_answer_and_the_next_turn_is_found_in_the_cache(kind, tmp_path):
    talk = Conversation(kind, tmp_path)
    # Bytes of ASCII, which a translation leaves as they are.
    prompt = [token % 90 for token in random_prompt(talk.rig.rng, KEPT - 30)]
    text, [(found, before), (head, after)] = talk.turn(prompt)
    assert found == 0 and len(before.tokens) <= KEPT
    assert STRIDE < len(after.tokens) < STRIDE + ANSWER
    assert head == (0 if kind == "recurrent" else HEAD)  # no snapshot of its state was there
    stats = talk.target.stats
    drafts, accepted = stats.draft_tokens, stats.accepted_tokens

    _, [(found, session)] = talk.turn(text + prompt[:20], 24)
    assert found >= STRIDE - 16
    assert stats.draft_tokens > drafts
    if kind == "ordinary":
        assert session.tokens[: len(text) - STRIDE] == text[:HEAD] + text[HEAD + STRIDE :]
    if kind != "recurrent":
        assert stats.accepted_tokens - accepted > 0.9 * (stats.draft_tokens - drafts)
    talk.rig.assert_nothing_leaked()


def test_a_cut_text_serves_neither_another_tenant_nor_the_drafters_users(tmp_path):
    talk = Conversation("ordinary", tmp_path)
    prompt = random_prompt(talk.rig.rng, KEPT + 1)
    found = [talk.turn(prompt, 12, tenant=each)[1][0][0] for each in (b"a", b"b", b"a")]
    assert found == [0, 0, STRIDE]
    talk.rows.clear()
    talk.rig.answers([prompt[:HEAD] + prompt[HEAD + STRIDE :]], 1, on="drafter", tenant=b"a")
    assert talk.rows[0].start == 0
