import json
from dataclasses import replace

import pytest

from spectre.serving import limits
from spectre.serving.dialects.schemas import ResponsesRequest
from spectre.serving.dialects.store import ResponseStore, Stored, item_id
from spectre.serving.errors import ApiError


def item(role, text):
    return json.dumps({"role": role, "content": text}).encode()


def turn(previous, question, answer="Yes"):
    return Stored(previous, [item("user", question)], [item("assistant", answer)], b"{}")


def said(store, **fields):
    body = ResponsesRequest.model_validate(fields)
    messages = store.recall(body).put_into(body).to_neutral().prompt.messages
    return [text for message in messages for text in message.content]


def test_a_conversation_comes_back_in_order_from_any_of_its_responses():
    store = ResponseStore(1 << 20)
    store.add("resp_a", turn(None, "1", "2"))
    store.add("resp_b", turn("resp_a", "3", "4"))
    assert said(store, previous_response_id="resp_b", input="5", instructions="0") == list("012345")
    assert said(store, previous_response_id="resp_a", input="5") == list("125")
    assert said(store, input=[{"id": item_id("msg", "resp_b", 0)}]) == ["4"]
    for missing in ("msg_b_1", "msg_b_-1", "msg_c_0", "other", f"msg_b_{'9' * 5000}"):
        with pytest.raises(ApiError, match=r"^input\.0\.id: ") as caught:
            said(store, input=[{"type": "item_reference", "id": missing}])
        assert caught.value.status == 404


def test_a_full_store_drops_the_conversation_that_was_used_longest_ago():
    store = ResponseStore(3 * turn(None, "a").size())
    store.add("resp_a", turn(None, "a"))
    store.add("resp_b", turn(None, "b"))
    store.add("resp_c", turn("resp_a", "c"))
    said(store, previous_response_id="resp_c")
    store.add("resp_d", turn(None, "d"))
    store.add("resp_too_large", turn(None, "e" * 10_000))
    assert said(store, previous_response_id="resp_c") == ["a", "Yes", "c", "Yes"]
    for dropped in ("resp_b", "resp_too_large"):
        with pytest.raises(ApiError, match="no such response"):
            store.get(dropped)


def test_a_conversation_with_a_turn_missing_is_refused_and_not_shortened():
    store = ResponseStore(1 << 20)
    store.add("resp_a", turn(None, "a"))
    store.add("resp_b", turn("resp_a", "b"))
    store.delete("resp_a")
    with pytest.raises(ApiError) as caught:
        said(store, previous_response_id="resp_b")
    assert caught.value.code == "previous_response_not_found"


def test_stored_items_count_toward_the_limits_of_a_body():
    store = ResponseStore(limits.STORE_BYTES)
    store.add("resp_long", turn(None, "a", "b" * (limits.BODY_BYTES // 2)))
    store.add("resp_many", Stored(None, [item("user", "a")] * limits.MESSAGES, [], b"{}"))
    for fields in (
        {"input": [{"id": "msg_long_0"}] * 2},
        {"input": "one more", "previous_response_id": "resp_many"},
    ):
        with pytest.raises(ApiError, match=r"^input: with what it refers to, it is over"):
            said(store, **fields)


def test_the_tools_of_a_long_conversation_are_stored_once_and_freed_with_it():
    def with_tools(previous, letter):
        return Stored(
            previous, [item("user", "a")], [], b'{"id":1}', [b'"tools":"%s"' % (letter * 400_000)]
        )

    store, latest = ResponseStore(1 << 20), None
    for number in range(400):
        store.add(f"resp_{number}", with_tools(latest, b"a"))
        latest = f"resp_{number}"
    assert len(said(store, previous_response_id=latest)) == 400
    assert store.get("resp_0").repeated[0] is store.get(latest).repeated[0]
    assert json.loads(store.get(latest).whole_response()) == {"id": 1, "tools": "a" * 400_000}
    store.add("resp_b", with_tools(None, b"b"))
    store.add("resp_c", with_tools(None, b"c"))
    assert store.get("resp_b") and store.get("resp_c")
    with pytest.raises(ApiError, match="no such response"):
        store.get(latest)


def test_a_request_takes_the_salt_of_what_it_refers_to_unless_it_has_its_own():
    def salt(**fields):
        body = ResponsesRequest.model_validate(fields)
        return store.recall(body).put_into(body).cache_salt

    store = ResponseStore(1 << 20)
    store.add("resp_a", replace(turn(None, "a"), cache_salt="first"))
    assert salt(previous_response_id="resp_a") == salt(input=[{"id": "msg_a_0"}]) == "first"
    assert salt(previous_response_id="resp_a", cache_salt="own") == "own"
