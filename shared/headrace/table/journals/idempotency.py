"""Journals of what each named write did: by idempotency key, and by a push's id.

Where a table spans groups, each adds a record for the shards that it wrote. A record
counts in the stripes of its own time, and is read as those that have its keys now.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from headrace.errors import IdempotencyConflict, InvalidUsage
from headrace.stored import Members
from headrace.table.core.definition import Definition
from headrace.table.core.journal import TIME, Segment, SegmentCache
from headrace.table.core.keys.hashing import Words
from headrace.table.core.result import WriteResult, combined, result_from_json, result_to_json
from headrace.table.core.view import TableView

KEY_LENGTH_MAX = 1024

_RECORDED = Members("shards", "result", "content", "error")
_SCHEMA = pa.schema(
    {TIME: pa.int64(), "hash_high": pa.uint64(), "hash_low": pa.uint64(), "done": pa.string()}
)


@dataclass(frozen=True, kw_only=True)
class RecordedWrite:
    """What a write did to some shards."""

    shards: frozenset[int]
    result: WriteResult
    content: str | None = None  # Its fingerprint.
    error: tuple[str, str] | None = None  # Its stored name, and the message.


def check_key(key: object) -> None:
    if not isinstance(key, str) or not 0 < len(key) <= KEY_LENGTH_MAX:
        raise InvalidUsage(f"idempotency_key must be a text of 1 to {KEY_LENGTH_MAX:,} characters.")


def check_content(earlier: Sequence[RecordedWrite], content: str) -> None:
    if any(done.content != content for done in earlier):
        raise IdempotencyConflict(
            "That idempotency key was already used for other rows, so nothing was written; give "
            "each batch its own key."
        )


def not_done(shards: Collection[int], earlier: Sequence[RecordedWrite]) -> frozenset[int]:
    return frozenset(shards).difference(*(done.shards for done in earlier))


def first_result(earlier: Sequence[RecordedWrite]) -> WriteResult:
    """Return what a repeat of a write gives."""
    return replace(combined([done.result for done in earlier]), repeated=True)


def write_records(view: TableView, by_name: Mapping[str, RecordedWrite]) -> pa.Table:
    number, now_ms = view.definition.sharding.number, view.stamp_ms()

    def encode(done: RecordedWrite) -> str:
        shards = f"{sum(1 << shard for shard in done.shards):x}"
        fields = _RECORDED.dump(done) | {"shards": shards, "result": result_to_json(done.result)}
        return json.dumps(fields | ({"sharding": number} if number else {}))

    high, low = _hashes(list(by_name))
    columns = [np.full(len(by_name), now_ms), high, low, list(map(encode, by_name.values()))]
    return pa.table(columns, schema=_SCHEMA)


class WriteJournal:
    """Looks up recorded writes by their names."""

    def __init__(self, view: TableView) -> None:
        self._view, self._cache = view, SegmentCache(view.storage, _by_hash)

    def find(
        self, segments: Sequence[Segment], names: Sequence[str], expired_ms: int
    ) -> dict[str, list[RecordedWrite]]:
        found: dict[str, list[RecordedWrite]] = {name: [] for name in names}
        high, low = _hashes(names := list(found))
        for stored, records in self._cache.newest_first(segments, expired_ms) if names else ():
            starts, stops = stored.searchsorted(high), stored.searchsorted(high, "right")
            for at in np.flatnonzero(stops > starts).tolist():
                for record in records[starts[at] : stops[at]].to_pylist():
                    if record["hash_low"] == low[at] and record[TIME] > expired_ms:
                        found[names[at]].append(_decode(record["done"], self._view.definition))
        return found


def _by_hash(records: pa.Table) -> tuple[Words, pa.Table]:
    ordered = records.sort_by("hash_high")
    return ordered["hash_high"].to_numpy(), ordered


def _decode(text: str, definition: Definition) -> RecordedWrite:
    fields = json.loads(text)
    bits = int(fields["shards"], 16)
    stripes = frozenset(stripe for stripe in range(bits.bit_length()) if bits >> stripe & 1)
    if (then := definition.shardings[fields.pop("sharding", 0)]) is not definition.sharding:
        stripes = definition.sharding.stripes_meeting(then, stripes)
    fields |= {
        "shards": stripes,
        "result": result_from_json(fields["result"]),
        "error": fields["error"] and tuple(fields["error"]),
    }
    return RecordedWrite(**_RECORDED.load(fields, "The record of an earlier write"))


def _hashes(names: Sequence[str]) -> tuple[Words, Words]:
    """Only a digest is stored, because keys are sometimes made from tokens."""
    digests = (hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:16] for name in names)
    words = np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)
    return words[0::2], words[1::2]
