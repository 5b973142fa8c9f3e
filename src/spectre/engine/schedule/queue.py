"""The requests that wait for admission."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator

from spectre.engine.schedule.request import Request

# Only so many waiting calls are considered for a place ahead of their turn.
CONSIDERED_CALLS = 64
_Groups = OrderedDict[Hashable, OrderedDict[int, Request]]


class Queue:
    """A lower `priority` goes first. Within one, groups take turns, so that a call with many
    choices keeps no other call waiting.
    """

    def __init__(self) -> None:
        self._by_priority: dict[int, _Groups] = {}
        self._requests: dict[int, Request] = {}
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Request, *, first: bool = False) -> None:
        key = request.submit.id
        groups = self._by_priority.setdefault(request.submit.priority, OrderedDict())
        group = groups.setdefault(request.group, OrderedDict())
        group[key] = self._requests[key] = request
        self.tokens += len(request.sequence.tokens)
        if first:
            group.move_to_end(key, last=False)
            groups.move_to_end(request.group, last=False)

    def heads(self) -> Iterator[Request]:
        """The first of each group that has the best priority, in their turns."""
        groups = self._by_priority[min(self._by_priority)].values() if self._requests else ()
        return (next(iter(group.values())) for group in itertools.islice(groups, CONSIDERED_CALLS))

    def group_size(self, request: Request) -> int:
        return len(self._by_priority[request.submit.priority][request.group])

    def remove(self, key: int) -> None:
        """Its group goes to the back."""
        if request := self._requests.pop(key, None):
            self.tokens -= len(request.sequence.tokens)
            groups = self._by_priority[request.submit.priority]
            group = groups.pop(request.group)
            del group[key]
            if group:
                groups[request.group] = group
            elif not groups:
                del self._by_priority[request.submit.priority]

    def bring_forward(self, request: Request) -> None:
        self._by_priority[request.submit.priority].move_to_end(request.group, last=False)
