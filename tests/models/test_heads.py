"""A head that is wired wrongly only runs slowly, so these compare its drafts with its makers'."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.rigs.stock import ENVIRONMENTS, ROOT, program
from spectre.errors import NeedsVllm, SetupError
from spectre.models.checkpoint import open_checkpoint
from tests.support.heads import saved_pair
from tests.support.models import greedy_answer, random_model, random_prompt, save
from tests.support.rig import Rig, drafts_by_length

DEPTH, COUNT = 4, 12
PROMPTS = [random_prompt(random.Random(length), length) for length in (3, 45)]
# Sizes that vLLM's kernels take.
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.1}
# On a CPU, vLLM has a delta net only in 16 bits, where rounding would hide a small difference.
NO_DELTA_NET = {"layer_types": ["full_attention"] * 2}
SPECIAL = {"mtp": NO_DELTA_NET, "mtp-experts": NO_DELTA_NET}


def our_drafts(pair, prompt):
    """The answer, and the drafts that followed each length of the text. The prompt is chunked."""
    rig = Rig()
    settings = {"policy": "ordinary", "num_speculative_tokens": DEPTH, "max_num_batched_tokens": 20}
    drafts = drafts_by_length(rig.add("target", pair.open(), **settings))
    [answer] = rig.answers([prompt], COUNT + DEPTH)
    return answer, drafts


@pytest.mark.engines
@pytest.mark.parametrize(
    "kind",
    [
        "mtp",
        "mtp-experts",
        "eagle3-specforge",
        "eagle3-speculators",
        "dflash",
        "dflash-speculators",
    ],
)
def test_a_head_drafts_as_it_does_in_vllm(kind, tmp_path):
    pair = saved_pair(kind, tmp_path, **SIZES | SPECIAL.get(kind, {}))
    config = {"method": kind.partition("-")[0], "num_speculative_tokens": DEPTH}
    config |= {"model": pair.head} if pair.head else {}
    case = {"target": pair.target, "config": config, "dtype": "float32"}
    case = json.dumps(case | {"prompts": PROMPTS, "count": COUNT})
    command = [program("vllm", "python"), "-m", "tests.support.engines.vllm_drafts", case]
    ran = subprocess.run(
        command, env=os.environ | ENVIRONMENTS["vllm"], cwd=ROOT, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr[-6000:]
    found = next(line for line in ran.stdout.splitlines() if line.startswith('[{"answer"'))
    for prompt, theirs in zip(PROMPTS, json.loads(found), strict=True):
        answer, drafts = our_drafts(pair, prompt)
        assert answer[:COUNT] == theirs["answer"]
        expected = {at: own for at, own in theirs["drafts"] if at < len(prompt) + COUNT}
        assert len(expected) > COUNT / 2
        assert {at: drafts.get(at) for at in expected} == expected


@torch.no_grad()
def assistants_drafts(model, assistant, text):
    """As transformers' own generation calls it."""
    run = model.model(torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
    state, drafts = run.last_hidden_state[:, -1:], [text[-1]]
    for _ in range(DEPTH):
        embedded = model.get_input_embeddings()(torch.tensor([drafts[-1:]]))
        out = assistant(
            inputs_embeds=torch.cat([embedded, state], dim=-1),
            position_ids=torch.tensor([[len(text) - 1]]),
            shared_kv_states=run.shared_kv_states,
        )
        state = out.last_hidden_state
        drafts.append(int(out.logits.argmax()))
    return drafts[1:]


@pytest.mark.parametrize("kind", ["assistant", "assistant-clusters"])
def test_gemmas_assistant_drafts_as_it_does_in_transformers(kind, tmp_path):
    pair = saved_pair(kind, tmp_path)
    assistant = AutoModelForCausalLM.from_pretrained(pair.head)
    for prompt in PROMPTS:
        answer, drafts = our_drafts(pair, prompt)
        assert answer == greedy_answer(pair.model, prompt, len(answer))
        whole = {at: own for at, own in drafts.items() if len(own) == DEPTH}
        assert len({tuple(own) for own in whole.values()}) > COUNT / 3
        texts = {at: (prompt + answer)[:at] for at in whole}
        assert whole == {at: assistants_drafts(pair.model, assistant, texts[at]) for at in whole}


def test_an_mtp_head_in_fp8_drafts_as_its_dequantised_twin(tmp_path):
    pair = saved_pair("mtp-fp8", tmp_path)
    found = our_drafts(pair, PROMPTS[1])
    tensors = load_file(path := Path(pair.target, "model.safetensors"))
    scaled = [name.removesuffix("_scale_inv") for name in tensors if name.endswith("_scale_inv")]
    for name in scaled:  # each of these small matrices is one block
        tensors[name] = tensors[name].float() * tensors.pop(f"{name}_scale_inv")
    save_file({name: each.clone() for name, each in tensors.items()}, path)
    assert len(scaled) == 7 and our_drafts(pair, PROMPTS[1]) == found


def test_a_checkpoints_own_head_is_used_unless_something_rules_it_out(tmp_path):
    pair = saved_pair("mtp", tmp_path)
    assert pair.open().head and pair.open(lookup=False).head
    for settings in ({"checkpoint_head": False}, {"policy": "off"}, {"lend": "tcp://127.0.0.1:1"}):
        assert pair.open(**settings).head is None
    assert pair._replace(head=save(pair.model, tmp_path / "small")).open().head is None
    # A fine-tuned model's config still counts the layer that its weights have lost.
    assert open_checkpoint(str(tmp_path / "small")).head is None
    asked = {"given": frozenset({"checkpoint_head"})}
    assert pair.open(lend="tcp://127.0.0.1:1", **asked).head
    with pytest.raises(SetupError, match="small has no MTP head"):
        pair._replace(target=str(tmp_path / "small")).open(**asked)


@pytest.mark.parametrize(
    ("kind", "other", "cause"),
    [
        ("eagle3-speculators", {"hidden_size": 64}, "for makers/tiny, not for .*size of 32"),
        ("eagle3-specforge", {"vocab_size": 300}, "vocabulary of 264, and finds 300"),
        ("eagle3-speculators", {"num_hidden_layers": 4}, "reads layer 8, and there are 4"),
        ("dflash", {"num_hidden_layers": 7}, "number of layers of 8, and finds 7"),
        ("assistant", {}, "family of gemma4, and finds qwen3"),
    ],
)
def test_a_head_for_another_target_is_refused_by_name(kind, other, cause, tmp_path):
    pair = saved_pair(kind, tmp_path)
    model = random_model("qwen3", **{"num_hidden_layers": 8} | other)
    with pytest.raises(SetupError, match=cause) as refusal:
        pair._replace(target=save(model, tmp_path / "other")).open()
    assert pair.head in str(refusal.value) and str(tmp_path / "other") in str(refusal.value)


def test_an_assistant_for_other_layers_is_refused_as_it_loads(tmp_path):
    other = save(random_model("gemma4_text", num_key_value_heads=1), tmp_path / "other")
    pair = saved_pair("assistant", tmp_path)._replace(target=other)
    with pytest.raises(SetupError, match="other sliding_attention layers"):
        Rig().add("target", pair.open(), draft_model=pair.head)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "is a DFlash2DraftModel head"),
        ({"speculators_model_type": "dspark"}, "is a dspark head"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "with 2 layers"),
        ({"sample_from_anchor": True}, "with sample_from_anchor"),
    ],
)
def test_a_kind_of_head_that_spectre_lacks_is_named(changes, cause, tmp_path):
    pair = saved_pair("dflash", tmp_path)
    path = Path(pair.head, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(NeedsVllm, match=cause):
        pair.open()


def test_a_head_in_place_of_the_model_is_told_where_it_belongs(tmp_path):
    with pytest.raises(SetupError, match="pass it as --draft-model"):
        open_checkpoint(saved_pair("eagle3-speculators", tmp_path).head)
