"""The messages of `pgoutput`, protocol 1, sorted by table. No loop here runs once for each change.

A buffer is viewed as a big-endian number at every byte, so one vector of positions reads a field of
all its messages.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.inputs.values.arrays import Integers, groups_of

HEADER_BYTES = 25  # Before each message: `w`, two positions, and the time at which it was sent.
EPOCH_US = 946_684_800 * 10**6  # PostgreSQL's times count from 2000.
_PADDING = bytes(48)  # A field may be read past the end of the last message, and then ignored.


class MessageBuffer:
    """Some messages in one buffer."""

    def __init__(self, content: bytes | bytearray, offsets: Integers) -> None:
        self.buffer = pa.py_buffer(b"".join([content, _PADDING]))
        self.offsets, self.starts = offsets, offsets[:-1]

    @classmethod
    def of(cls, array: pa.Array) -> "MessageBuffer":
        _, offsets, content = array.buffers()
        ends = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        return cls(content[int(ends[0]) : int(ends[-1])], ends - ends[0])

    def numbers(self, at: Integers, kind: str) -> Integers:
        """Read a number at each position. Its kind is as NumPy spells it."""
        count = len(self.buffer) - np.dtype(kind).itemsize + 1
        view = np.ndarray(count, f">{kind}", self.buffer, strides=1)
        found: Integers = view[at].astype(np.int64)
        return found

    def cut(self, offsets: Integers, kind: pa.DataType) -> pa.Array:
        """Return the bytes from each position to the next, without copying them."""
        buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets)), self.buffer]
        return pa.Array.from_buffers(kind, len(offsets) - 1, buffers)


@dataclass(frozen=True)
class Run:
    """Consecutive inserts, updates and deletes of one table, or without messages a truncate."""

    messages: pa.Array | None
    lsns: Integers  # These three are of each change's transaction.
    times: Integers
    xids: Integers
    ordinals: Integers  # Among the transaction's changes to the table, once they are numbered.

    @classmethod
    def joined(cls, runs: Sequence["Run"]) -> "Run":
        if len(runs) == 1:
            return runs[0]
        messages, *numbers = zip(*(vars(run).values() for run in runs), strict=True)
        return cls(pa.concat_arrays(messages), *map(np.concatenate, numbers))

    @property
    def size(self) -> int:
        return 32 * len(self) + (0 if self.messages is None else int(self.messages.nbytes))

    def numbered(self, ordinals: Integers) -> "Run":
        return replace(self, ordinals=ordinals)

    def __len__(self) -> int:
        return len(self.lsns)

    def __getitem__(self, rows: slice) -> "Run":
        messages = None if self.messages is None else self.messages[rows]
        return Run(
            messages, self.lsns[rows], self.times[rows], self.xids[rows], self.ordinals[rows]
        )


class Description(NamedTuple):
    """What the server says of a table, before its first change and after any invalidation."""

    lsn: int
    identity: str
    columns: list[tuple[str, int]]  # Each name, with its type's oid.
    key: set[str]


class PartitionUsed(NamedTuple):
    """The partition in which a table's next change was made."""

    lsn: int
    oid: int


Event = Run | Description | PartitionUsed


class Router:
    """Sorts one connection's messages by table. A transaction may span many calls."""

    def __init__(self, lsn: int) -> None:
        self.received = lsn  # Every transaction that committed before this has been sorted.
        self.lag_seconds = 0.0  # From the commit of the last transaction to its sending.
        self.latest: dict[int, int] = {}  # By oid, the last transaction that changed the table.
        self.is_asked_for_status = False
        self._open = np.zeros(3, np.int64)  # The last transaction's position, time and id.
        self._described: int | None = None  # The table of the last message, if it described one.

    def route(self, messages: MessageBuffer) -> Iterator[tuple[int, Event]]:
        """Yield events with their tables' oids. Those of one table are in order."""
        starts, read = messages.starts, messages.numbers
        is_keepalive = read(starts, "u1") == ord("k")
        body = starts + HEADER_BYTES
        kinds = np.where(is_keepalive, 0, read(body, "u1"))
        begins = body[kinds == ord("B")]
        fields = read(begins + 1, "i8"), read(begins + 9, "i8") + EPOCH_US, read(begins + 17, "u4")
        transactions = np.column_stack([self._open, np.stack(fields)])
        of_message = np.cumsum(kinds == ord("B"))
        self._open = transactions[:, -1]
        ends = [read(body[kinds == ord("C")] + 10, "i8"), read(starts[is_keepalive] + 1, "i8")]
        self.is_asked_for_status |= bool(read(starts[is_keepalive] + 17, "u1").any())
        self.lag_seconds = 0.0
        if len(data := starts[~is_keepalive]):
            sent = read(data[-1:] + 17, "i8")[0] + EPOCH_US
            self.lag_seconds = float(sent - self._open[1]) / 1e6

        array = messages.cut(messages.offsets, pa.large_binary())
        is_change = np.isin(kinds, list(b"IUD"))
        rare = self._rare_events(array, kinds, transactions, of_message)
        changes = np.flatnonzero(is_change)
        oids, labels = np.unique(read(body[changes] + 1, "u4"), return_inverse=True)
        by_oid = {int(oids[label]): changes[own] for label, own in groups_of(labels)}

        def events_of(oid: int) -> Iterator[Event]:
            left = by_oid.get(oid, changes[:0])
            for place, event in (*rare.get(oid, ()), (len(kinds), None)):
                before, left = left[: (count := left.searchsorted(place))], left[count:]
                if count:
                    lsns, times, xids = transactions[:, of_message[before]]
                    yield Run(array.take(before), lsns, times, xids, before)
                if event is not None:
                    yield event

        for oid in by_oid.keys() | rare.keys():
            for event in events_of(oid):
                if isinstance(event, Run):
                    self.latest[oid] = int(event.lsns[-1])
                yield oid, event
        self.received = int(np.concatenate([[self.received], *ends]).max())

    def _rare_events(
        self, array: pa.Array, kinds: Integers, transactions: Integers, of_message: Integers
    ) -> dict[int, list[tuple[int, Event]]]:
        """Return each table's descriptions and truncates, with their places among the messages."""
        events: dict[int, list[tuple[int, Event]]] = {}
        places = np.flatnonzero((kinds != 0) & (kinds != ord("Y")))
        for step in np.flatnonzero(np.isin(kinds[places], list(b"RT"))).tolist():
            place = int(places[step])
            lsns, times, xids = transactions[:, of_message[place : place + 1]]
            message, lsn = array[place].as_py()[HEADER_BYTES:], int(lsns[0])
            if step and kinds[places[step - 1]] != ord("R"):
                self._described = None
            number = int.from_bytes(message[1:5])
            if message[0] == ord("T"):
                for oid in struct.unpack_from(f">{number}I", message, 6):
                    events.setdefault(oid, []).append((place, Run(None, lsns, times, xids, lsns)))
                continue
            # A partition is described right after the table through which it is published.
            if self._described is not None:
                events.setdefault(self._described, []).append((place, PartitionUsed(lsn, number)))
            events.setdefault(number, []).append((place, _description(message, lsn)))
            self._described = number
        if len(places) and kinds[places[-1]] != ord("R"):
            self._described = None
        return events


def _description(message: bytes, lsn: int) -> Description:
    _, _, rest = message[5:].split(b"\0", 2)  # After the schema's name and the table's.
    identity, count, rest = chr(rest[0]), int.from_bytes(rest[1:3]), rest[3:]
    columns, key = [], set()
    for _ in range(count):
        is_key, (name, rest) = rest[0] & 1, rest[1:].split(b"\0", 1)
        columns.append((name.decode(), int.from_bytes(rest[:4])))
        key |= {name.decode()} if is_key else set()
        rest = rest[8:]
    return Description(lsn, identity, columns, key)
