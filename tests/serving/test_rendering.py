"""A slow chat template is bounded, stops when its client leaves, and holds up nobody."""

import asyncio
import threading

import pytest

from spectre.engine.commands import Ready
from spectre.errors import SetupError
from spectre.serving import limits
from spectre.serving.dialects.prompts import Prompter
from spectre.serving.errors import ApiError
from spectre.serving.generation.neutral import Call, Chat, Function, Message, Tools
from spectre.serving.generation.templates import ChatTemplate
from spectre.serving.http.rendering import Renderer
from spectre.settings import Settings
from tests.support.models import VOCAB, byte_tokenizer, checkpoint_of

# Its time is the fourth power of the number of messages, so a thousand would never end.
SLOW = (
    "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% for d in messages %}"
    "{% if d.role == 'none' %}!{% endif %}{% endfor %}{% endfor %}{% endfor %}"
    "{{ a.content }}{{ filler }}{% endfor %}"
)
AN_HOUR = 3600


def chat_of(count, **variables):
    return Chat([Message("user", ["a"])] * count, variables=variables)


@pytest.fixture(scope="module")
def template():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = SLOW
    return ChatTemplate(tokenizer)


def test_a_rendering_that_outgrows_its_first_allowance_gives_the_same_text(template):
    renderer = Renderer(template.render, (0.001, AN_HOUR))
    assert asyncio.run(renderer.render(chat_of(12))) == template.render(chat_of(12)) == "a" * 12


def test_an_endless_rendering_is_refused(template):
    with pytest.raises(ApiError, match=r"messages: the chat template takes over 0\.02 s"):
        asyncio.run(Renderer(template.render, (0.01, 0.02)).render(chat_of(1000)))


def test_a_rendering_that_multiplies_its_input_is_refused(template):
    chat = chat_of(5, filler="a" * (limits.RENDERED_CHARACTERS // 4))
    with pytest.raises(ApiError, match=f"makes over {limits.RENDERED_CHARACTERS} characters"):
        asyncio.run(Renderer(template.render).render(chat))


def test_others_pass_endless_renderings_which_stop_when_their_clients_leave(template):
    threads = set()

    def render(chat):
        threads.add(threading.current_thread())
        return template.render(chat)

    async def scenario():
        renderer = Renderer(render, (0.02, AN_HOUR))
        endless = [asyncio.create_task(renderer.render(chat_of(1000))) for _ in range(3)]
        while len(threads) < 2:
            await asyncio.sleep(0.01)
        assert await renderer.render(chat_of(1)) == "a"
        assert not any(task.done() for task in endless)
        for task in endless:
            task.cancel()
        # This one needs the thread that the endless ones had.
        assert await renderer.render(chat_of(25)) == "a" * 25

    asyncio.run(scenario())


CALLS = [Message("assistant", calls=[Call("1", "f", "{}")] * 50_000)]
WIDE = [Function("f", parameters={"properties": {str(at): {} for at in range(50_000)}})]


@pytest.mark.parametrize(
    "chat",
    [Chat(CALLS), Chat([Message("user", ["a"])], Tools(WIDE, WIDE))],
    ids=["history", "schema"],
)
def test_a_slow_rewrite_is_stopped_before_the_template_runs(chat, monkeypatch):
    tokenizer = byte_tokenizer()
    # It shows only the descriptions of a tool's parameters, so schemas are rewritten for it.
    tokenizer.chat_template = (
        "{# <tool_call> #}{{ messages }}{% for t in tools or [] %}"
        "{% for p in t.function.parameters.properties.values() %}{{ p.description }}"
        "{% endfor %}{% endfor %}"
    )
    template = ChatTemplate(tokenizer)
    monkeypatch.setattr(template, "_apply", lambda *_: pytest.fail("the rewrite ran to its end"))
    with pytest.raises(ApiError, match="takes over"):
        asyncio.run(Renderer(template.render, (0.005,)).render(chat))


def test_a_template_that_never_ends_on_a_probe_is_refused_at_the_start(model, monkeypatch):
    monkeypatch.setattr(limits, "RENDER_SECONDS", 0.05)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% set messages = messages * 1000 %}" + SLOW
    with pytest.raises(SetupError, match=r"chat template of .* takes too long"):
        Prompter(Settings("tiny"), checkpoint_of(model, tokenizer=tokenizer), Ready(512, VOCAB))
