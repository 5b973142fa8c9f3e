"""Keeps responses in memory, so that a later request can go on from one."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pydantic import TypeAdapter

from spectre.serving import limits
from spectre.serving.dialects.schemas import ResponsesRequest
from spectre.serving.dialects.schemas.response_items import Item, ItemReference
from spectre.serving.errors import ApiError

# About what Python adds to a response, and to each of its items.
_RESPONSE_OVERHEAD_BYTES, _ITEM_OVERHEAD_BYTES = 1024, 48
_ITEM: TypeAdapter[Item] = TypeAdapter(Item)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An item's id says where it is stored, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


@dataclass(frozen=True, slots=True)
class Stored:
    """Holds only its own turn, as JSON, so that a long conversation is not kept many times over."""

    previous_id: str | None
    inputs: Sequence[bytes]
    outputs: Sequence[bytes]
    response: bytes  # without the members below
    # Members of the response that are large and the same in turn after turn, such as `"tools":[…]`.
    repeated: Sequence[bytes] = ()
    cache_salt: str | None = None

    def whole_response(self) -> bytes:
        return b",".join([self.response.removesuffix(b"}"), *self.repeated]) + b"}"

    def size(self) -> int:
        """Without the repeated members, which the store holds and counts once."""
        items = [*self.inputs, *self.outputs]
        overhead = _RESPONSE_OVERHEAD_BYTES + _ITEM_OVERHEAD_BYTES * len(items)
        return overhead + sum(map(len, items)) + len(self.response) + len(self.cache_salt or "")


class Conversation(NamedTuple):
    """A request's items, each as JSON."""

    earlier: list[bytes]
    new: list[bytes]
    cache_salt: str | None  # the request's own, or else that of the turns that it builds on

    @property
    def size(self) -> int:
        return sum(map(len, self.earlier)) + sum(map(len, self.new))

    def put_into(self, body: ResponsesRequest) -> ResponsesRequest:
        """The body with all of its conversation spelled out in `input`."""
        items = list(map(_ITEM.validate_json, self.earlier))
        for item, stored in zip(body.input, self.new, strict=True):
            items.append(_ITEM.validate_json(stored) if isinstance(item, ItemReference) else item)
        return body.model_copy(update={"input": items, "cache_salt": self.cache_salt})


class ResponseStore:
    """Those of one API key. The least recently used go first. Safe to call from several threads."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity, self._size = capacity_bytes, 0
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._one_copy: dict[bytes, bytes] = {}  # of each repeated member
        self._uses: Counter[bytes] = Counter()
        self._lock = threading.Lock()

    def add(self, response_id: str, stored: Stored) -> None:
        if stored.size() + sum(map(len, stored.repeated)) > self._capacity:
            return
        with self._lock:
            self._size += stored.size() + sum(len(m) for m in stored.repeated if not self._uses[m])
            shared = [self._one_copy.setdefault(member, member) for member in stored.repeated]
            self._uses.update(shared)
            self._responses[response_id] = replace(stored, repeated=shared)
            self._trim()

    def resize(self, capacity_bytes: int) -> None:
        with self._lock:
            self._capacity = capacity_bytes
            self._trim()

    def get(self, response_id: str, param: str = "response_id") -> Stored:
        with self._lock:
            if stored := self._responses.get(response_id):
                self._responses.move_to_end(response_id)
        if stored is None:
            problem = "no such response is stored, or part of its conversation has been dropped"
            code = "previous_response_not_found" if param == "previous_response_id" else None
            raise ApiError(f"{param}: {problem}", param, 404, code)
        return stored

    def delete(self, response_id: str) -> None:
        self.get(response_id)
        with self._lock:
            if stored := self._responses.pop(response_id, None):
                self._release(stored)

    def recall(self, body: ResponsesRequest) -> Conversation:
        """Reading a conversation's responses also makes them the last to be dropped."""
        turns, response_id = [], body.previous_response_id
        while response_id is not None:
            turns.append(stored := self.get(response_id, "previous_response_id"))
            response_id = stored.previous_id
        earlier = [item for turn in reversed(turns) for item in (*turn.inputs, *turn.outputs)]
        new = []
        for index, item in enumerate(body.input):
            if isinstance(item, ItemReference):
                stored, output = self._item(item.id, f"input.{index}.id")
                turns.append(stored)
                new.append(output)
            else:
                new.append(item.model_dump_json(by_alias=True, exclude_none=True).encode())
        salts = [body.cache_salt, *(turn.cache_salt for turn in turns)]
        conversation = Conversation(earlier, new, next(filter(None, salts), None))
        if len(earlier) + len(new) > limits.MESSAGES or conversation.size > limits.BODY_BYTES:
            limit = f"{limits.MESSAGES} items or {limits.BODY_BYTES} bytes"
            raise ApiError.about("input", f"with what it refers to, it is over {limit}")
        return conversation

    def _item(self, wanted_id: str, param: str) -> tuple[Stored, bytes]:
        """The response that has this output item, and the item."""
        response_part, _, index = wanted_id.partition("_")[2].partition("_")
        stored = self.get(f"resp_{response_part}", param)
        if not (index.isdecimal() and len(index) < 10 and int(index) < len(stored.outputs)):
            raise ApiError(f"{param}: its response has no such item", param, 404)
        return stored, stored.outputs[int(index)]

    def _trim(self) -> None:
        while self._size > self._capacity:
            self._release(self._responses.popitem(last=False)[1])

    def _release(self, stored: Stored) -> None:
        self._size -= stored.size()
        for member in stored.repeated:
            self._uses[member] -= 1
            if not self._uses[member]:
                self._size -= len(member)
                del self._uses[member], self._one_copy[member]
