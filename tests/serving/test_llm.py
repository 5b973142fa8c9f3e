import asyncio
import subprocess
import sys

import psutil
import pytest
import torch

import spectre
from benchmarks.rigs.servers import wait_until
from spectre.cli.inputs.keywords import settings_of
from spectre.llm import ChatOptions, GenerateOptions
from spectre.serving.dialects.schemas import ChatRequest, CompletionRequest
from spectre.settings import Settings
from tests.support.models import greedy_answer, save
from tests.support.taught import TOOLS, taught_model, tokenizer_for


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(taught_model(), tmp_path_factory.mktemp("model"), tokenizer_for("qwen"))


def test_batches_come_back_in_order_and_a_bad_one_costs_nothing(folder):
    before = psutil.Process().children()
    with spectre.LLM(folder, draft_model=folder, policy="ordinary", max_num_seqs=2) as llm:
        prompts = [[token] * (token + 1) for token in range(7)]
        results = llm.generate(prompts, max_tokens=9, temperature=0, ignore_eos=True, n=2)
        expected = [greedy_answer(taught_model(), prompt, 9) for prompt in prompts]
        assert [result.token_ids for result in results] == [e for e in expected for _ in range(2)]
        assert sum(result.accepted_tokens for result in results) > 0

        with pytest.raises(ValueError, match="Input 1: prompt: it has 5000 tokens"):
            llm.generate(["a", "a" * 5000])
        with pytest.raises(ValueError, match="temprature: this field is not supported"):
            llm.generate("a", temprature=0)
        banana = {"type": "json_schema", "json_schema": {"schema": {"type": "banana"}}}
        with pytest.raises(ValueError, match="response_format"):
            llm.generate(["a", "b"], response_format=banana)
        assert llm.generate([]) == []

        async def as_in_a_notebook():
            return llm.chat([{"role": "user", "content": "both"}], tools=TOOLS, temperature=0)

        [answer] = asyncio.run(as_in_a_notebook())
        assert (answer.reasoning, answer.text, answer.finish_reason) == (
            "Hm.",
            "On it.",
            "tool_calls",
        )
        assert [call["function"]["name"] for call in answer.tool_calls] == ["add", "say"]
    assert psutil.Process().children() == before
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


def test_each_prompt_has_its_own_settings_and_comes_as_soon_as_it_is_done(
    folder, monkeypatch, capfd
):
    monkeypatch.setattr("spectre.serving.batch.runner.LINE_SECONDS", 0)
    shared = {"temperature": 0, "ignore_eos": True, "max_tokens": 5}
    with spectre.LLM(folder, max_num_seqs=3) as llm:
        each = [{"max_tokens": 40}, {"n": 2, "prompt_logprobs": 0}, {}]
        results = llm.generate([[1, 2], [3, 4], [5]], each, **shared)
        wanted = [([1, 2], 40), ([3, 4], 5), ([3, 4], 5), ([5], 5)]
        assert [(result.prompt_token_ids, result.token_ids) for result in results] == [
            (prompt, greedy_answer(taught_model(), prompt, count)) for prompt, count in wanted
        ]
        own = taught_model()(torch.tensor([[3]])).logits[0, 0].log_softmax(0)[4].item()
        assert results[0].prompt_logprobs is None
        assert results[2].prompt_logprobs[1][4]["logprob"] == pytest.approx(own, abs=1e-3)
        assert "Answered: 2 of 3" in capfd.readouterr().err

        # The first would take thousands of steps, and closing the generator aborts it.
        each, engine = [{"max_tokens": 4000}, {}], llm._runner._engine
        finished = llm.generate_as_completed(["a", "b"], each, progress=False, **shared)
        assert next(finished)[0] == 1
        finished.close()
        wait_until(lambda: not (engine.load or engine.stats.running), "it is aborted")
        assert engine.stats.generated_tokens < 4000
        assert "Answered" not in capfd.readouterr().err

        asks = [[{"role": "user", "content": "why"}]] * 2
        each = [{}, {"chat_template_kwargs": {"enable_thinking": False}}]
        answers = dict(llm.chat_as_completed(asks, each, temperature=0))
        assert [answers[index][0].text for index in (0, 1)] == ["Just so.", "No idea."]
        with pytest.raises(ValueError, match="each: it has 1 entries for 2 inputs"):
            llm.chat_as_completed(asks, [{}])
        with pytest.raises(ValueError, match=r"Input 1: .*bad_words"):
            llm.generate(["a", "b"], [{}, {"bad_words": ["x"]}], structured_outputs={"regex": "x"})

        unfinished = llm.generate_as_completed(["a", "b"], [{"max_tokens": 4000}, {}], **shared)
        next(unfinished)
    with pytest.raises(RuntimeError, match=r"closed|stopped"):
        next(unfinished)


def test_a_script_needs_no_main_guard_and_no_close(folder, tmp_path):
    (script := tmp_path / "batch.py").write_text(
        f"import spectre\nllm = spectre.LLM({folder!r})\n"
        "print(llm.generate('why:<think></think>', temperature=0)[0].text)"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, result.stderr.count("Traceback")) == (
        0,
        "No idea.\n",
        0,
    )


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"dtype": "int4"}, "dtype: Input should be 'auto', 'bfloat16'"),
        ({"max_modle_len": 9}, "Did you mean max_model_len"),
        ({"tensor_parallel_size": 2}, "Only vLLM can honour --tensor-parallel-size"),
        ({"engine": "vllm"}, "only Spectre's own engine"),
    ],
)
def test_a_bad_setting_is_a_setup_error(folder, keywords, cause):
    with pytest.raises(spectre.SetupError, match=cause):
        spectre.LLM(folder, **keywords)


def test_keywords_mean_what_their_flags_do(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", "not read")
    keywords = {
        "model": tmp_path,
        "kv_cache_memory_bytes": "300M",
        "max_model_len": 2e3,
        "tensor_parallel_size": 1,
        "trust_remote_code": True,
        "enable_prefix_caching": False,
        "dtype": "half",
        "drafter": "ipc://a",
        "revision": None,
        "speculative_config": {"model": "small", "num_speculative_tokens": 5},
    }
    assert settings_of(keywords) == Settings(
        str(tmp_path),
        kv_cache_memory_bytes=300 << 20,
        max_model_len=2000,
        enable_prefix_caching=False,
        dtype="float16",
        drafter=("ipc://a",),
        draft_model="small",
        num_speculative_tokens=5,
    )


def test_the_typed_options_are_request_fields():
    assert GenerateOptions.__optional_keys__ <= CompletionRequest.model_fields.keys()
    assert ChatOptions.__optional_keys__ <= ChatRequest.model_fields.keys()
