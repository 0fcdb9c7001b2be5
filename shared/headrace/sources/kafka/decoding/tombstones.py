"""Finding tombstones, and those that only repeat the delete before them, as Debezium's do.

Such a one has no sequence, so it would take a row that its delete has left for being newer.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch
from headrace.inputs.formats.json_records import DIGITS_KEPT, parse_lines
from headrace.inputs.values.arrays import Integers, Mask, to_mask
from headrace.sources.kafka.decoding.framing import as_lines
from headrace.sources.kafka.messages import Messages

# How many offsets after its delete a tombstone may come. Transactions' markers and other producers'
# messages can lie between them. It is bounded so that a restart can read as far back.
DISTANCE_MAX = 20
_NULL_BYTES_MAX = 16  # Of JSON's or Avro's null, with a registry's header.
_NULL_PAYLOADS = (r'^\s*\{\s*"payload"\s*:\s*null', r'"payload"\s*:\s*null\s*\}\s*$')


def are_spelled_out(contents: pa.Array) -> Mask:
    """Mark the JSON values that stand for null, as Kafka Connect's converter may write them."""
    found = to_mask(pc.equal(contents, pa.scalar(b"null", contents.type))).copy()
    if len(rows := np.flatnonzero(_mention_null_payload(contents))):
        lines = parse_lines(as_lines(contents.take(rows)), 0, DIGITS_KEPT)
        found[rows] = [_wraps_null(line.value) for line in lines]
    return found


def may_be_tombstones(contents: pa.Array) -> Mask:
    is_short = pc.less_equal(pc.binary_length(contents).fill_null(0), _NULL_BYTES_MAX)
    return to_mask(is_short) | _mention_null_payload(contents)


def are_deletes(parts: Sequence[Batch], count: int) -> Mask:
    """Mark the messages that only delete. An update that changes its key also upserts."""
    found = np.zeros(count, np.bool_)
    for part in (part for part in parts if part.deletes is not None):
        found[np.asarray(part.numbers)[part.deletes]] = True
        found[np.asarray(part.numbers)[~np.asarray(part.deletes)]] = False
    return found


def just_before(context: Sequence[Messages], messages: Messages, tombstones: Integers) -> Messages:
    """Return those of the context that come before the messages, and may have a tombstone's key."""
    partitions, firsts = np.unique(messages.partitions, return_index=True)
    starts = np.zeros(1 + max(part.partitions.max(initial=0) for part in (messages, *context)), int)
    starts[partitions] = messages.offsets[firsts]
    near = Messages.joined([part.before(starts, DISTANCE_MAX) for part in context])
    return near.take(np.flatnonzero(to_mask(pc.is_in(near.keys, messages.keys.take(tombstones)))))


def are_repeats(messages: Messages, deletes: Mask, tombstones: Integers) -> Mask:
    """Mark the tombstones whose key's last value, in their partition, was a recent delete."""
    keys = pc.index_in(messages.keys, messages.keys.take(tombstones), skip_nulls=True)
    rows = np.flatnonzero(to_mask(keys.is_valid()))
    labels = keys.drop_null().to_numpy().astype(np.int64) << 32 | messages.partitions[rows]
    order = np.argsort(labels, kind="stable")
    rows, labels, found = rows[order], labels[order], np.zeros(len(messages), np.bool_)
    last = np.maximum.accumulate(np.where(np.isin(rows, tombstones), 0, np.arange(len(rows))))
    is_near = messages.offsets[rows] - messages.offsets[rows[last]] <= DISTANCE_MAX
    found[rows] = (labels == labels[last]) & deletes[rows[last]] & is_near
    return found[tombstones]


def _mention_null_payload(contents: pa.Array) -> Mask:
    first, last = (to_mask(pc.match_substring_regex(contents, each)) for each in _NULL_PAYLOADS)
    return first | last


def _wraps_null(value: object) -> bool:
    if not isinstance(value, dict) or value.keys() != {"schema", "payload"}:
        return False
    return value["payload"] is None and isinstance(value["schema"], dict | None)
