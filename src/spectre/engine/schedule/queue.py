"""The requests that wait for admission."""

from collections import OrderedDict
from collections.abc import Hashable

from spectre.engine.schedule.request import Request


class Queue:
    """Groups take turns, so that a call with many choices keeps no other call waiting."""

    def __init__(self) -> None:
        self._groups: OrderedDict[Hashable, OrderedDict[int, Request]] = OrderedDict()
        self._requests: dict[int, Request] = {}
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Request, *, first: bool = False) -> None:
        key = request.submit.id
        group = self._groups.setdefault(request.group, OrderedDict())
        group[key] = self._requests[key] = request
        self.tokens += len(request.sequence.tokens)
        if first:
            group.move_to_end(key, last=False)
            self._groups.move_to_end(request.group, last=False)

    def head(self) -> Request:
        return next(iter(next(iter(self._groups.values())).values()))

    def remove(self, key: int) -> None:
        """Its group goes to the back."""
        if request := self._requests.pop(key, None):
            self.tokens -= len(request.sequence.tokens)
            group = self._groups.pop(request.group)
            del group[key]
            if group:
                self._groups[request.group] = group

    def send_back(self, request: Request) -> None:
        self._groups.move_to_end(request.group)
