"""A topic as a `Source`. Each group reads it for its own shards."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from headrace.errors import InvalidInput, ServiceError
from headrace.inputs.batch import Batch
from headrace.inputs.formats.input_file import ReadSettings
from headrace.inputs.values.arrays import Integers
from headrace.sources.kafka.broker import TopicFetcher, TopicState, broker_of
from headrace.sources.kafka.decoding.decoder import Decoder
from headrace.sources.kafka.decoding.tombstones import DISTANCE_MAX, may_be_tombstones
from headrace.sources.kafka.lag import Lag
from headrace.sources.kafka.messages import Messages, Offsets
from headrace.sources.kafka.position import (
    TopicPosition,
    begin,
    check_follows,
    furthest,
    offsets_from,
    positions_of,
)
from headrace.sources.kafka.settings import Topic, declare_topic
from headrace.sources.kafka.status import TopicLag
from headrace.sources.messages import MESSAGES, MessageSource
from headrace.table.core.provenance import Provenance
from headrace.table.core.view import TableView
from headrace.table.write.crash_guard import CrashGuard
from headrace.table.write.report import Report
from headrace.table.write.source import Piece, Positions, SourceRecords

_NONE = np.zeros(0, np.int64)
_SETTINGS_SECONDS = 300  # Between two looks at the topic's own settings.


@dataclass(frozen=True, kw_only=True)
class TopicPiece(Piece):
    """The messages between two positions."""

    start: TopicPosition
    messages: int


@dataclass(frozen=True)
class _Recent:
    """The last messages before a position. Those before the offsets `since` are unknown."""

    since: Integers
    end: TopicPosition
    messages: Messages

    def followed_by(self, messages: Messages, end: Offsets) -> "_Recent":
        last = [part.before(np.array(end), DISTANCE_MAX) for part in (self.messages, messages)]
        return _Recent(self.since, self.end._replace(offsets=end), Messages.joined(last))


class TopicSource(MessageSource[TopicPiece]):
    """A topic as one table's source. Each round reads as far as it went at the `look` before."""

    def __init__(self, topic: Topic, view: TableView, settings: ReadSettings) -> None:
        self.topic, self._view, self._settings = topic, view, settings
        self._fetcher, self._lag = TopicFetcher(topic), Lag()
        self._state: TopicState | None = None
        self._settings_at = 0.0
        self._recent: _Recent | None = None

    @property
    def name(self) -> str:
        return self.topic.source

    def look(self) -> TopicState:
        broker, looked_at = broker_of(self.topic), time.time()
        self._state = state = broker.state(self.topic)
        self._lag.note_ends(state.ends, looked_at)
        if time.monotonic() >= self._settings_at:
            self._lag.tombstone_seconds = broker.tombstone_seconds(self.topic)
            self._settings_at = time.monotonic() + _SETTINGS_SECONDS
        return state

    def lag(self, shards: Iterable[int]) -> TopicLag | None:
        found = positions_of(self._view, self.topic)
        offsets = [found[shard].offsets for shard in shards if shard in found]
        return self._lag.of(offsets) if offsets and self._state else None

    def try_first_piece(self) -> None:
        """Raise if the table cannot go on, or before a misspelt key is fixed in a new one."""
        state = self._state or self.look()
        for at in (found := positions_of(self._view, self.topic, len(state.ends))).values():
            self._check(at)
        if found or self._view.snapshot.schema:
            return
        offsets = offsets_from(self.topic, state, self._view.options.start_from)
        at = TopicPosition(state.identity, self.topic.mode == "patch", offsets)
        with closing(TopicFetcher(self.topic)) as fetcher:
            for messages, _ in fetcher.fetch(state.identity, offsets, state.ends, is_exact=True):
                next(self._decoder(at).batches(messages))
                return

    def read(self, at: Positions, guard: CrashGuard) -> Iterable[TopicPiece]:
        state = self._state or self.look()
        if () in at.values():
            begin(self._view, self.topic, state)
            first = positions_of(self._view, self.topic)[0]
            # It is refused for the position that has moved, and all is read again.
            return [TopicPiece(batch=None, end=at, start=first, messages=0)]
        count = max(len(state.ends), *(len(TopicPosition.of(each).offsets) for each in at.values()))
        found = {shard: TopicPosition.of(stored, count) for shard, stored in at.items()}
        reached = furthest(each.offsets for each in found.values())
        # Shards that have come from several groups are first brought to one position.
        behind = [each for each in found.values() if each.offsets != reached]
        start = min(behind or found.values())
        if start.identity != state.identity or start.offsets[: len(state.ends)] != state.ends:
            self._check(start)
        until = self.topic.until
        goal = (
            reached
            if behind
            else furthest([start.offsets, state.ends if until is None else tuple(until)])
        )
        if goal == start.offsets:
            return ()
        shards = [shard for shard, each in found.items() if each == start]
        if self.topic.mode is not None:
            start = start._replace(is_patch=self.topic.mode == "patch")
        is_exact = bool(behind) or until is not None
        return self._pieces(self._decoder(start), start, goal, shards, is_exact=is_exact)

    def refuse(self, piece: TopicPiece, error: InvalidInput) -> TopicPiece:
        """Fetch its messages again, and reject only those that are at fault."""
        start, end = piece.start, TopicPosition.of(next(iter(piece.end.values())))
        if not (messages := self._fetched(start, start.offsets, end.offsets)):
            return replace(piece, batch=None)  # Compaction has taken them meanwhile.
        self._recall(decoder := self._decoder(start), messages, start, None)
        refused, count = decoder.refusals(messages)
        if not refused and count == len(messages):  # Only the write itself meets the fault.
            refused, count = {0: str(error)} if count == 1 else {}, 1
        offsets = end.offsets if count == len(messages) else None
        messages = messages.between(0, count)
        batch, offsets = decoder.batch(messages, refused), offsets or messages.after(start.offsets)
        return _piece(batch, start, offsets, list(piece.end), count)

    def records(self, pieces: Sequence[TopicPiece], report: Report) -> SourceRecords:
        is_first = 0 in pieces[0].end  # So that they count once, however many groups there are.
        return SourceRecords(counts={MESSAGES: is_first * sum(piece.messages for piece in pieces)})

    def provenance(self, pieces: Sequence[TopicPiece]) -> Provenance:
        stored = next(iter(pieces[-1].end.values()))  # It is empty before the topic has begun.
        end = TopicPosition.of(stored) if stored else pieces[-1].start
        spans = enumerate(zip_longest(pieces[0].start.offsets, end.offsets, fillvalue=0))
        read = (f"partition {n}, offsets {a} to {b - 1}" for n, (a, b) in spans if b > a)
        return Provenance.of(self.topic.origin, read)

    def _check(self, at: TopicPosition) -> None:
        """Another writer may have read on since the last look."""
        state = self._state
        if state is None or any(map(int.__gt__, at.offsets, state.ends)):
            state = broker_of(self.topic).state(self.topic)
        check_follows(self.topic, at, state)

    def _decoder(self, at: TopicPosition) -> Decoder:
        mode = "patch" if at.is_patch else "upsert"
        settings = self._view.read_settings(replace(self._settings, mode=mode))
        declare_topic(self.topic.url, mode=mode, format=settings.format)
        return Decoder(self.topic, len(at.offsets), self._view.storage, settings)

    def _pieces(
        self,
        decoder: Decoder,
        at: TopicPosition,
        goal: Offsets,
        shards: list[int],
        *,
        is_exact: bool,
    ) -> Iterator[TopicPiece]:
        has_rows = bool(self._view.snapshot.schema)
        try:
            for messages, end in self._fetcher.fetch(
                at.identity, at.offsets, goal, is_exact=is_exact
            ):
                if broker_of(self.topic).identity(self.topic) != at.identity:
                    raise ServiceError(f"{self.topic.origin} has been made anew.")
                notices = self._lag.note_read(self.topic, messages, at.offsets, has_rows=has_rows)
                if decoder.may_have_deletes:
                    recent = self._recall(decoder, messages, at, self._recent)
                    self._recent = recent.followed_by(messages, end)
                yield from self._decoded(decoder, messages, at, end, shards, notices)
                at = at._replace(offsets=end)
        except ServiceError:
            # It may have fallen behind the topic's start, which has better words.
            with suppress(ServiceError):
                check_follows(self.topic, at, broker_of(self.topic).state(self.topic))
            raise

    def _recall(
        self, decoder: Decoder, messages: Messages, at: TopicPosition, recent: _Recent | None
    ) -> _Recent:
        """Show the decoder the messages before a piece, if a tombstone may repeat one of them."""
        if recent is None or recent.end != at:
            recent = _Recent(np.array(at.offsets), at, messages.take(_NONE))
        reach = np.maximum(messages.offsets - DISTANCE_MAX, 0)
        unknown = np.flatnonzero(reach < recent.since[messages.partitions])
        if decoder.may_have_deletes and may_be_tombstones(messages.values.take(unknown)).any():
            since = np.array(at.offsets) - DISTANCE_MAX
            earliest = broker_of(self.topic).state(self.topic).starts
            found = self._fetched(at, tuple(map(max, since.tolist(), earliest)), at.offsets)
            recent = _Recent(since, at, found or messages.take(_NONE))
        decoder.note_context(recent.messages, messages)
        return recent

    def _fetched(self, at: TopicPosition, start: Offsets, end: Offsets) -> Messages | None:
        """Read some messages apart from the consumer, which another thread may be using."""
        with closing(TopicFetcher(self.topic)) as fetcher:
            parts = [some for some, _ in fetcher.fetch(at.identity, start, end, is_exact=True)]
        return Messages.joined(parts) if parts else None

    def _decoded(
        self,
        decoder: Decoder,
        messages: Messages,
        at: TopicPosition,
        end: Offsets,
        shards: list[int],
        notices: Sequence[str],
    ) -> Iterator[TopicPiece]:
        done = 0
        for batch, count in decoder.batches(messages):
            is_last = count == len(messages) and not batch.truncation
            offsets = end if is_last else messages.between(0, count).after(at.offsets)
            yield _piece(replace(batch, notices=notices), at, offsets, shards, count - done)
            at, done = at._replace(offsets=offsets), count


def _piece(
    batch: Batch, start: TopicPosition, end: Offsets, shards: list[int], count: int
) -> TopicPiece:
    stored = start._replace(offsets=end).stored
    return TopicPiece(batch=batch, end=dict.fromkeys(shards, stored), start=start, messages=count)
