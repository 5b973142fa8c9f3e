"""Gives each sequence its lane and its pages of the KV cache, from the prefix cache if it can.

A sequence has the first cache group's pages for all of its tokens from the start. Those of the
sliding groups come a step ahead of its prefill, and go when they are behind the window.
"""

import hashlib
from array import array
from collections.abc import Collection, Iterator

from spectre.engine.device.interface import Capacity
from spectre.engine.schedule.page_store import PageStore
from spectre.engine.schedule.snapshots import Snapshots
from spectre.engine.sequence import Row, Sequence
from spectre.kernels.layout import PAGE, pages_for


class PagePool:
    def __init__(self, capacity: Capacity, *, caching: bool) -> None:
        self._capacity, self._caching = capacity, caching
        self._lanes = list(reversed(range(capacity.lanes)))
        self._snapshots = Snapshots(self._lanes) if caching and capacity.recent else None
        on_forget = self._snapshots.forget if self._snapshots else lambda name: None
        self._store = PageStore(capacity.pages, on_forget)
        self.size = self._store.size
        # A sliding group's page is named by the first group's hash, and one of these.
        self._suffixes = [bytes([group]) for group in range(1, capacity.groups)]

    @property
    def free(self) -> int:
        return self._store.free

    @property
    def has_lane(self) -> bool:
        """Recurrent state is large, so a model that has it can run out of lanes."""
        return bool(self._lanes or (self._snapshots and self._snapshots.lanes))

    def _behind_window(self, tokens: int) -> int:
        """How many of a sequence's first pages no sliding layer reads after so many tokens."""
        return max(tokens - self._capacity.kept, 0) // PAGE

    def cached_hashes(self, sequence: Sequence) -> list[bytes]:
        """Of the longest start of it that the prefix cache has: a hash for each page."""
        hashes, page_of = list[bytes](), self._store.page_of
        # The last token is always computed, because its logits are needed.
        while self._caching and (len(hashes) + 1) * PAGE < len(sequence.tokens):
            if (digest := _hash(sequence, hashes)) not in page_of:
                break
            hashes.append(digest)
        # The sliding groups need only their last window. If they lack a page, it ends before that.
        for index in reversed(range(len(hashes)) if self._suffixes else ()):
            if index < self._behind_window(len(hashes) * PAGE):
                break
            if not all(hashes[index] + suffix in page_of for suffix in self._suffixes):
                del hashes[index:]
        return hashes

    def admit(self, sequence: Sequence, spare: int = 0) -> bool:
        """Gives it a lane and pages, if `spare` other sequences could still grow by a page."""
        hashes, store, capacity = self.cached_hashes(sequence), self._store, self._capacity
        shared, snapshots, snapshot_lane = len(hashes), self._snapshots, None
        if snapshots:
            usable, snapshot_lane = snapshots.find(hashes)
            del hashes[usable:]
        cached, dropped = len(hashes) * PAGE, self._behind_window(len(hashes) * PAGE)
        pages = [store.page_of[digest] for digest in hashes]
        sliding = [
            [0] * dropped + [store.page_of[digest + suffix] for digest in hashes[dropped:]]
            for suffix in self._suffixes
        ]
        hits = pages + [page for own in sliding for page in own[dropped:]]
        wanted = capacity.pages_to_hold(len(sequence.tokens) - cached, capacity.step_tokens)
        if wanted + store.count_idle(hits) + spare * capacity.groups > self.free:
            return False
        if snapshots and not snapshots.make_room(but=snapshot_lane) and snapshots.make_room():
            return self.admit(sequence, spare)  # its own snapshot had the last lane
        if not self._lanes:
            return False
        for page in hits:
            store.share(page)
        sequence.lane, sequence.hashes, sequence.computed = self._lanes.pop(), hashes, cached
        sequence.pages, sequence.sliding, sequence.dropped = pages, sliding, dropped
        if snapshots:
            snapshots.begin(sequence, snapshot_lane, shared)
        self._grow([pages], len(sequence.tokens))
        # With a window and a step of its own, it can always go on in the pages that it frees.
        ahead = cached + capacity.kept + capacity.step_tokens
        return self._grow(sliding, min(len(sequence.tokens), ahead))

    def _grow(self, groups: list[list[int]], tokens: int) -> bool:
        """Grows each of these lists to hold `tokens`. Takes nothing if there is not enough."""
        wanted = [max(pages_for(tokens) - len(pages), 0) for pages in groups]
        if sum(wanted) > self.free:
            return False
        for pages, count in zip(groups, wanted, strict=True):
            pages.extend(self._store.take() for _ in range(count))
        return True

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Grows it to hold `tokens`. Takes nothing if there is not enough."""
        return tokens <= sequence.room or self._grow([sequence.pages, *sequence.sliding], tokens)

    def reserve_next_chunk(self, sequence: Sequence) -> bool:
        """Takes pages for the next chunk of its prefill. False if not one token has room."""
        if not self._grow([sequence.pages], len(sequence.tokens)):
            return False
        self._slide_ahead(sequence)
        return sequence.room >= min(sequence.computed + 1, len(sequence.tokens))

    def _slide_ahead(self, sequence: Sequence) -> None:
        if sliding := sequence.sliding:
            most = min(len(sequence.pages), len(sliding[0]) + self.free // len(sliding)) * PAGE
            self._grow(sliding, min(sequence.computed + self._capacity.step_tokens, most))

    def next_chunk(self, sequence: Sequence, budget: int) -> Row:
        """The next part of its prefill, which is counted as computed. It samples nothing."""
        start, snapshot = sequence.computed, None
        size = min(sequence.behind, budget, sequence.room - start)
        if self._snapshots:
            size, snapshot = self._snapshots.plan(sequence, size)
        sequence.computed += size
        return Row(sequence, start, size, 0, snapshot=snapshot)

    def publish(self, sequence: Sequence, committed: int) -> None:
        """Offers the pages that can never be written again to the prefix cache.

        It also frees those behind the sliding window. A step under way may still read them, but
        steps run in order, so their next holder writes only after that.
        """
        settled = min(sequence.computed, committed - 1)
        while self._caching and ((index := len(sequence.hashes)) + 1) * PAGE <= settled:
            sequence.hashes.append(digest := _hash(sequence, sequence.hashes))
            self._store.offer(sequence.pages[index], digest)
            for pages, suffix in zip(sequence.sliding, self._suffixes, strict=True):
                self._store.offer(pages[index], digest + suffix)
        if self._snapshots:
            self._snapshots.publish(sequence)
        if sequence.sliding and (behind := self._behind_window(settled)) > sequence.dropped:
            for index in range(sequence.dropped, behind):
                for pages in sequence.sliding:
                    self._store.release(pages[index])
            sequence.dropped = behind
            self._slide_ahead(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        """Takes its pages out of the prefix cache, because their KV cannot be trusted."""
        for page in _held(sequence):
            self._store.forget(page)
        # Those that it has dropped are still there under their names.
        for name in (digest + suffix for digest in sequence.hashes for suffix in self._suffixes):
            self._store.forget(self._store.page_of.get(name, 0))

    def release(self, sequence: Sequence) -> None:
        if sequence.lane < 0:
            return
        for page in _held(sequence):
            self._store.release(page)
        if self._snapshots:
            self._snapshots.release(sequence)
        self._lanes.append(sequence.lane)
        sequence.pages, sequence.sliding, sequence.hashes, sequence.uploaded = [], [], [], ()
        sequence.lane, sequence.computed, sequence.epoch = -1, 0, sequence.epoch + 1

    def audit(self, sequences: Collection[Sequence]) -> None:
        """Raises unless these sequences hold exactly the pages and lanes that are not free."""
        lanes = [*self._lanes, *(self._snapshots.lanes if self._snapshots else ())]
        for sequence in sequences:
            lanes += [sequence.lane, *(snapshot.lane for snapshot in sequence.snapshots)]
        if sorted(lane for lane in lanes if lane >= 0) != list(range(self._capacity.lanes)):
            raise RuntimeError(f"Lanes leaked: {len(lanes)} of {self._capacity.lanes} are known")
        self._store.audit(page for sequence in sequences for page in _held(sequence))


def _held(sequence: Sequence) -> Iterator[int]:
    """Its last pages come first, so that a shared prefix outlives the text that followed it."""
    for index in reversed(range(len(sequence.pages))):
        yield sequence.pages[index]
        if sequence.sliding and sequence.dropped <= index < len(sequence.sliding[0]):
            yield from (pages[index] for pages in sequence.sliding)


def _hash(sequence: Sequence, earlier: list[bytes]) -> bytes:
    """Names the page after the `earlier` ones by all that precedes it, too."""
    start = len(earlier) * PAGE
    parent = earlier[-1] if earlier else hashlib.sha256(sequence.salt).digest()
    return hashlib.sha256(parent + array("i", sequence.tokens[start : start + PAGE])).digest()
