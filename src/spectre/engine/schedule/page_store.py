"""Which pages of the KV cache are free, and which full ones can be found again by their content."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable


class PageStore:
    """Page 0 is never given out: the padding of a step writes there."""

    def __init__(self, pages: int, on_forget: Callable[[bytes], None]) -> None:
        self.size, self._on_forget = pages - 1, on_forget
        self._blank = list(range(pages - 1, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached but unheld, oldest first
        self._holders = [0] * pages
        self.page_of: dict[bytes, int] = {}  # by its name
        self._name_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def take(self) -> int:
        """A page to write to. There must be a free one."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self.forget(page)
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._name_of:
            self._idle[page] = None
        else:
            self._blank.append(page)

    def offer(self, page: int, name: bytes) -> None:
        if name not in self.page_of:
            self.page_of[name], self._name_of[page] = page, name

    def forget(self, page: int) -> None:
        if name := self._name_of.pop(page, None):
            del self.page_of[name]
            self._on_forget(name)

    def audit(self, pages: Iterable[int]) -> None:
        """Raises unless these are exactly the pages that are held, once for each holder."""
        held = Counter(pages)
        counted = {page: count for page, count in enumerate(self._holders) if count}
        if held != counted or len(held) + self.free != self.size:
            raise RuntimeError(
                f"KV pages leaked: {len(held)} held, {self.free} of {self.size} free"
            )
