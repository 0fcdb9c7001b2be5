"""What a worker makes of an inbox entry, and the outcome that its producer is told."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from headrace.cluster.core.records import refusing_unknown
from headrace.cluster.inbox.inbox import Bookmark, EntryId, InboxEntry
from headrace.errors import (
    BadRows,
    HeadraceError,
    IdempotencyConflict,
    InvalidInput,
    MissingColumn,
    ReceiptExpired,
    ReceiptLost,
    UnreadableFile,
    is_lack_of_memory,
)
from headrace.failpoints import Failpoint
from headrace.inputs.batch import Batch, Operation, Reject
from headrace.inputs.batch_bytes import decode_batch, encode_batch
from headrace.inputs.roles import Roles
from headrace.inputs.values.arrays import one_chunk
from headrace.inputs.values.json_values import to_json, to_python
from headrace.inputs.values.plain_arrays import simplify
from headrace.table.core.result import (
    RARE_COUNTS,
    WriteResult,
    combined,
    result_from_json,
    result_to_json,
)
from headrace.table.core.state import Position
from headrace.table.journals.fingerprint import fingerprint
from headrace.table.journals.idempotency import RecordedWrite, check_content, not_done

# What a push can meet, by the names that receipts store. A subclass is stored as its base.
_ERRORS: dict[str, type[HeadraceError]] = {
    "InvalidInput": InvalidInput,
    "MissingColumn": MissingColumn,
    "BadRows": BadRows,
    "UnreadableFile": UnreadableFile,
    "IdempotencyConflict": IdempotencyConflict,
    "ReceiptLost": ReceiptLost,
    "ReceiptExpired": ReceiptExpired,
}
_ERROR_NAMES: dict[type, str] = {kind: name for name, kind in _ERRORS.items()}
# As a reject's operation, and before a fingerprint, which an upsert's must not equal.
_SYNC = "sync"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"  # Arrow's. Its readers look no further.
# From here on, each byte costs Redis about three times what compressing it costs a producer.
_COMPRESSED_BYTES_MIN = 1 << 20

# As a push's rows are about to be decoded. It passes the inbox entry.
DECODING_PUSH = Failpoint("decoding a push")

_LOST = ReceiptLost(
    "Redis lost the push before it was wholly committed; send it again, with the same "
    "idempotency key if it had one."
)
_EXPIRED = ReceiptExpired(
    "The push was dealt with, but longer than receipt_retention ago, so its result is gone."
)


@dataclass(frozen=True)
class Push:
    """An inbox entry as a worker has read it, with what the table already knows of it."""

    entry: InboxEntry
    owed: frozenset[int]  # The shards that have yet to answer for it.
    batch: Batch | None = None
    earlier: Sequence[RecordedWrite] = ()  # Under its idempotency key.
    content: str | None = None  # Set if its idempotency key is to be recorded.
    error: HeadraceError | None = None
    # Other groups' answers. The table may have changed since, so the first of them binds the rest.
    verdicts: Sequence[RecordedWrite] = ()

    @property
    def id(self) -> str:
        return self.entry.header.push

    def stands_beside(self, verdicts: Sequence[RecordedWrite]) -> bool:
        """Say whether it would be treated the same, now that there are these answers."""
        if self.error is not None:
            return len(verdicts) == len(self.verdicts)
        return self.batch is None or not any(verdict.error for verdict in verdicts)

    @property
    def shards_to_write(self) -> frozenset[int]:
        return not_done(self.owed, self.earlier)

    def refused(self, error: InvalidInput) -> "Push":
        """Its producer may not be waiting, so the table keeps it as a reject."""
        origin, batch = f"push {self.entry.header.push}", self.batch
        reason = str(error) if origin in str(error) else f"{origin}: {error}"
        operation = batch.operation if batch else Operation.UPSERT
        record = _as_json_lines(batch) if batch else ""
        reject = Reject(
            origin, None, reason, record, _SYNC if self.entry.header.sync else operation
        )
        is_kept_already = any(verdict.error for verdict in self.verdicts)
        kept = Batch(rows=pa.table({}), unparsed=[reject], is_ours_alone=True)
        return Push(
            self.entry,
            self.owed,
            None if is_kept_already else kept,
            error=error,
            verdicts=self.verdicts,
        )

    def answer(self, written: WriteResult | None) -> RecordedWrite:
        if self.error is not None:
            error = _error_to_json(self.error)
            return RecordedWrite(shards=self.owed, result=WriteResult(version=None), error=error)
        # Of the groups that share an earlier record's shards now, only one may count it.
        parts = [
            replace(d.result, repeated=True) for d in self.earlier if min(d.shards) in self.owed
        ]
        return RecordedWrite(
            shards=self.owed, result=combined([*parts, *([written] if written else [])])
        )


def encode_push(batch: Batch) -> bytes:
    """The Arrow stream and its CRC-32: Redis has no checksum in its append-only file."""
    stream = encode_batch(batch, compresses=batch.size >= _COMPRESSED_BYTES_MIN)
    return stream + zlib.crc32(stream).to_bytes(4)


def _decode_push(content: bytes, bytes_max: int) -> Batch:
    # The producers of release 0.1 add no checksum.
    if not content.endswith(_END_OF_STREAM) and (
        zlib.crc32(memoryview(content)[:-4]).to_bytes(4) != content[-4:]
    ):
        raise InvalidInput("The push was damaged in Redis, and fails its checksum; send it again.")
    with refusing_unknown():
        batch = decode_batch(content)
    if (size := max(batch.size, len(batch.rows))) > bytes_max:
        raise InvalidInput(
            f"The push unpacks to {size:,} bytes, which is over push_max_bytes; split it."
        )
    if batch.is_shaped or batch.left_out is not None or batch.refusals is not None:
        raise InvalidInput(
            "The push says that it is shaped already; send it with Headrace's client."
        )
    return batch


def read_push(
    entry: InboxEntry,
    rows: bytes,
    owed: Mapping[int, Position],
    verdicts: Sequence[RecordedWrite],
    earlier: Sequence[RecordedWrite],
    roles: Roles,
    bytes_max: int,
) -> Push:
    DECODING_PUSH(entry)
    push, header = Push(entry, frozenset(owed), verdicts=verdicts), entry.header
    if not owed:
        return push
    if header.asks_after is not None:
        # These shards will be past this entry, so a commit of the push that is in flight will fail.
        bookmarks = map(Bookmark.from_position, owed.values())
        was_read = all(mark.has_passed(EntryId(*header.asks_after)) for mark in bookmarks)
        return replace(push, error=_EXPIRED if was_read else _LOST)
    if refusal := next((verdict.error for verdict in verdicts if verdict.error), None):
        return replace(push, error=_error_from(*refusal))
    try:
        # What the inbox has accepted at its true size stands, even if the limit is lower now.
        batch = _decode_push(rows, max(entry.cost, bytes_max))
        push = replace(
            push,
            batch=replace(
                batch,
                origin=f"push {header.push}",
                is_strict=header.is_strict and not verdicts,
                named_us=entry.id.microseconds,
            ),
        )
        if header.key is not None:
            content = (_SYNC if header.sync else "") + fingerprint([batch], roles)
            push = replace(push, content=content, earlier=earlier)
            check_content(earlier, content)
    except InvalidInput as error:
        return push.refused(error)
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        if is_lack_of_memory(error):
            raise MemoryError(str(error)) from error
        return replace(push, batch=None).refused(
            InvalidInput(f"The push cannot be decoded ({error!r}).")
        )
    return push if push.shards_to_write else replace(push, batch=None, content=None)


def outcome_of(answers: Sequence[RecordedWrite], shards: int) -> str:
    failures = sorted((answer.error for answer in answers if answer.error), reverse=True)
    if not failures and not_done(range(shards), answers):
        failures = [_error_to_json(_EXPIRED)]
    if not failures:
        result = result_to_json(combined([answer.result for answer in answers]))
        # An earlier release's producer fails on a count that it does not know, but not beside them.
        rare = {name: result.pop(name) for name in RARE_COUNTS if name in result}
        return json.dumps({"result": result} | ({"counts": rare} if rare else {}))
    kind, message = failures[0]
    if isinstance(_error_from(kind, message), InvalidInput) and len(failures) < len(answers):
        if all(answer.shards for answer in answers):
            message += " Another group had committed its part of the push before that."
        else:
            message += " Part of the sync was committed before that."
    return json.dumps({"error": [kind, message]})


def read_outcome(outcome: bytes) -> WriteResult | HeadraceError:
    fields = json.loads(outcome)
    if "result" not in fields:
        return _error_from(*fields["error"])
    return result_from_json(fields["result"] | fields.get("counts", {}))


def _error_to_json(error: HeadraceError) -> tuple[str, str]:
    name = next(_ERROR_NAMES[kind] for kind in type(error).__mro__ if kind in _ERROR_NAMES)
    return name, str(error)


def _error_from(kind: str, message: str) -> HeadraceError:
    return _ERRORS.get(kind, InvalidInput)(message)


def _as_json_lines(batch: Batch) -> str:
    names = batch.rows.column_names
    columns = (to_python(simplify(one_chunk(column))) for column in batch.rows.columns)
    return "\n".join(
        to_json(
            {
                n: c
                for n, c in zip(names, cells, strict=True)
                if n not in batch.given or batch.given[n][row]
            }
        )
        for row, cells in enumerate(zip(*columns, strict=True))
    )
