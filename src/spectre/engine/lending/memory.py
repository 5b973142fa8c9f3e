"""The lanes and KV pages of lent sessions, and their place in the prefix cache."""

import numpy as np

from spectre.engine.device.interface import Device
from spectre.engine.schedule.pages import PagePool
from spectre.engine.sequence import Row, Sequence
from spectre.kernels.layout import PAGE
from spectre.protocol.packing import Array
from spectre.speculation.arrays import Ints
from spectre.speculation.drafter.sessions import SessionTable

SESSION_SALT = b"session:"
NOT_STARTED = -1


class SessionMemory:
    """The session table has the tokens. A `Sequence` copies them only when the pool needs them."""

    def __init__(self, table: SessionTable, pool: PagePool, device: Device) -> None:
        self._table, self._pool, self._device = table, pool, device
        self.sequences: dict[int, Sequence] = {}  # by row
        # A session cannot draft until its first chunk of prefill has told the device of it.
        self.lanes = np.full(table.max_sessions, NOT_STARTED)
        self._reserved = np.zeros(table.max_sessions, np.int64)  # tokens that its pages can hold
        self._published = np.zeros(table.max_sessions, np.int64)  # its settled tokens at that time

    def known(self, tokens: Array) -> Array:
        """A target may have more added tokens, or an embedding table that is padded further."""
        return np.where(tokens < self._device.vocab_size, tokens, 0)

    def admit(self, row: int) -> bool:
        """Finds a new session's cached prefix. False if there is no room for its prefill."""
        table = self._table
        if row not in self.sequences:
            session = table.open[row]
            tokens = self.known(table.tokens[row, : table.settled[row]]).tolist()
            salt = SESSION_SALT + session.cache_salt
            sequence = Sequence(tokens, session.sampling, session.answer_start, salt)
            sequence.settled, sequence.omitted = max(len(tokens) - 1, 0), session.omitted
            if not self._pool.admit(sequence):
                return False
            self.sequences[row], table.computed[row] = sequence, sequence.computed
        return self._pool.reserve_next_chunk(self._synced(row))

    def reserve(self, rows: Ints, tokens: Ints) -> list[int]:
        """Grows each row to hold its `tokens`. Returns the rows for which there was no room."""
        short = tokens > self._reserved[rows]
        failed, grown = [], []
        if np.count_nonzero(short):
            for row, wanted in zip(rows[short].tolist(), tokens[short].tolist(), strict=True):
                if not self._pool.reserve(sequence := self.sequences[row], wanted):
                    failed.append(row)
                elif self.lanes[row] != NOT_STARTED:
                    grown.append(sequence)
                self._reserved[row] = sequence.room
            self._device.add_pages(grown)
        return failed

    def _synced(self, row: int) -> Sequence:
        table, sequence = self._table, self.sequences[row]
        same = sequence.settled or 0
        sequence.tokens[same:] = self.known(table.tokens[row, same : table.committed[row]]).tolist()
        # The last settled token may be run again, for its logits.
        sequence.settled = max(int(table.settled[row]) - 1, 0)
        sequence.computed = min(int(table.computed[row]), len(sequence.tokens))
        return sequence

    def next_chunk(self, row: int, budget: int) -> Row:
        """The next part of its prefill, which is counted as computed."""
        sequence = self._synced(row)
        chunk = self._pool.next_chunk(sequence, budget)
        self.lanes[row], self._table.computed[row] = sequence.lane, sequence.computed
        return chunk

    def publish(self, row: int) -> None:
        self._published[row] = settled = int(self._table.settled[row])
        self._pool.publish(self._synced(row), settled)

    def publish_full_pages(self, rows: Ints) -> None:
        """Keeps up with the generated text, so that closing a session has little left to hash."""
        for row in rows[self._table.settled[rows] >= self._published[rows] + PAGE].tolist():
            self.publish(row)

    def release(self, row: int) -> None:
        if row in self.sequences:
            self.publish(row)
            self._pool.release(self.sequences.pop(row))
            self.lanes[row], self._reserved[row], self._published[row] = NOT_STARTED, 0, 0
