"""Who holds which page of the KV cache, and which full pages can be found again by content."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection

from spectre.engine.schedule.snapshots import Snapshots
from spectre.engine.sequence import Row, Sequence
from spectre.kernels.layout import PAGE, pages_for


class PagePool:
    """Page 0 is never given out: the padding of a step writes there."""

    def __init__(self, pages: int, lanes: int, *, caching: bool, recurrent: bool = False) -> None:
        self.size, self._lane_count = pages - 1, lanes
        self._caching = caching
        self._lanes = list(reversed(range(lanes)))
        self._snapshots = Snapshots(self._lanes) if caching and recurrent else None
        self._blank = list(range(pages - 1, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached but unheld, oldest first
        self._holders = [0] * pages
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def has_lane(self) -> bool:
        """Recurrent state is large, so a model that has it can run out of lanes."""
        return bool(self._lanes or (self._snapshots and self._snapshots.lanes))

    def cached_pages(self, sequence: Sequence) -> tuple[list[int], list[bytes]]:
        """Those of its first pages that are in the prefix cache, and their hashes."""
        hits: list[int] = []
        hashes: list[bytes] = []
        # The last token is always computed, because its logits are needed.
        while self._caching and (len(hits) + 1) * PAGE < len(sequence.tokens):
            digest = _hash(sequence, hashes)
            if digest not in self._page_of:
                break
            hashes.append(digest)
            hits.append(self._page_of[digest])
        return hits, hashes

    def admit(self, sequence: Sequence, spare: int = 0) -> bool:
        """Gives it a lane and pages for all its tokens, if that leaves `spare` pages free."""
        hits, hashes = self.cached_pages(sequence)
        shared, snapshots, snapshot_lane = len(hits), self._snapshots, None
        if snapshots:
            usable, snapshot_lane = snapshots.find(hashes)
            del hits[usable:], hashes[usable:]
        in_use = sum(page not in self._idle for page in hits)
        if pages_for(len(sequence.tokens)) - in_use + spare > self.free:
            return False
        if snapshots and not snapshots.make_room(but=snapshot_lane) and snapshots.make_room():
            return self.admit(sequence, spare)  # its own snapshot had the last lane
        if not self._lanes:
            return False
        for page in hits:
            self._holders[page] += 1
            self._idle.pop(page, None)
        sequence.lane, sequence.pages, sequence.hashes = self._lanes.pop(), hits, hashes
        sequence.computed = len(hits) * PAGE
        if snapshots:
            snapshots.begin(sequence, snapshot_lane, shared)
        return self.reserve(sequence, len(sequence.tokens))

    def next_chunk(self, sequence: Sequence, budget: int) -> Row:
        """The next part of its prefill, which is counted as computed. It samples nothing."""
        start, size, snapshot = sequence.computed, min(sequence.behind, budget), None
        if self._snapshots:
            size, snapshot = self._snapshots.plan(sequence, size)
        sequence.computed += size
        return Row(sequence, start, size, 0, snapshot=snapshot)

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Grows it to hold `tokens`. Takes nothing if there is not enough."""
        if tokens <= len(sequence.pages) * PAGE:
            return True
        wanted = pages_for(tokens) - len(sequence.pages)
        if wanted > self.free:
            return False
        for _ in range(wanted):
            if self._blank:
                page = self._blank.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                self._forget(page)
            self._holders[page] = 1
            sequence.pages.append(page)
        return True

    def publish(self, sequence: Sequence, committed: int) -> None:
        """Offers the pages that can never be written again to the prefix cache."""
        settled = min(sequence.computed, committed - 1)
        while self._caching and (len(sequence.hashes) + 1) * PAGE <= settled:
            page = sequence.pages[len(sequence.hashes)]
            digest = _hash(sequence, sequence.hashes)
            sequence.hashes.append(digest)
            if digest not in self._page_of:
                self._page_of[digest], self._hash_of[page] = page, digest
        if self._snapshots:
            self._snapshots.publish(sequence)

    def _forget(self, page: int) -> None:
        del self._page_of[digest := self._hash_of.pop(page)]
        if self._snapshots:
            self._snapshots.forget(digest)

    def withdraw(self, sequence: Sequence) -> None:
        """Takes its pages out of the prefix cache, because their KV cannot be trusted."""
        for page in sequence.pages:
            if page in self._hash_of:
                self._forget(page)

    def release(self, sequence: Sequence) -> None:
        if sequence.lane < 0:
            return
        # Last pages first, so that a shared prefix outlives the text that followed it.
        for page in reversed(sequence.pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._hash_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
        if self._snapshots:
            self._snapshots.release(sequence)
        self._lanes.append(sequence.lane)
        sequence.lane, sequence.pages, sequence.hashes, sequence.uploaded_pages = -1, [], [], 0
        sequence.computed, sequence.epoch = 0, sequence.epoch + 1

    def audit(self, sequences: Collection[Sequence]) -> None:
        """Raises unless these sequences hold exactly the pages and lanes that are not free."""
        lanes = [*self._lanes, *(self._snapshots.lanes if self._snapshots else ())]
        for sequence in sequences:
            lanes += [sequence.lane, *(snapshot.lane for snapshot in sequence.snapshots)]
        if sorted(lane for lane in lanes if lane >= 0) != list(range(self._lane_count)):
            raise RuntimeError(f"Lanes leaked: {len(lanes)} of {self._lane_count} are known")
        held = Counter(page for sequence in sequences for page in sequence.pages)
        counted = {page: count for page, count in enumerate(self._holders) if count}
        if held != counted or len(held) + self.free != self.size:
            raise RuntimeError(
                f"KV pages leaked: {len(held)} held, {self.free} of {self.size} free"
            )


def _hash(sequence: Sequence, earlier: list[bytes]) -> bytes:
    """Names the page after the `earlier` ones by all that precedes it, too."""
    start = len(earlier) * PAGE
    parent = earlier[-1] if earlier else hashlib.sha256(sequence.salt).digest()
    return hashlib.sha256(parent + array("i", sequence.tokens[start : start + PAGE])).digest()
