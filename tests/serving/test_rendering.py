"""A slow chat template is bounded, stops when its client leaves, and holds up nobody."""

import asyncio
import threading

import pytest

from spectre.serving import limits
from spectre.serving.errors import ApiError
from spectre.serving.generation.neutral import Chat, Message
from spectre.serving.generation.templates import ChatTemplate
from spectre.serving.http.rendering import Renderer
from tests.support.models import byte_tokenizer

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
