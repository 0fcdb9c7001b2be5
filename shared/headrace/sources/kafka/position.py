"""How far a table has read a topic, where it begins, and how a user moves that."""

import datetime as dt
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import NamedTuple

from headrace.errors import HeadraceError, InvalidUsage
from headrace.options import moment
from headrace.sources.kafka.broker import TopicIdentity, TopicState, broker_of
from headrace.sources.kafka.messages import Offsets
from headrace.sources.kafka.settings import Topic
from headrace.table.core.state import Position
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.wording import counted


class TopicPosition(NamedTuple):
    """The topic, the mode in which it is read, and each partition's next offset."""

    identity: TopicIdentity
    is_patch: bool
    offsets: Offsets

    @classmethod
    def of(cls, stored: Position, partitions: int = 0) -> "TopicPosition":
        """A partition that has been added since is read from its start."""
        cluster, topic, is_patch, *offsets = stored
        offsets += [0] * (partitions - len(offsets))
        return cls(TopicIdentity(cluster, topic), bool(is_patch), tuple(offsets))

    @property
    def stored(self) -> Position:
        return (*self.identity, int(self.is_patch), *self.offsets)


def positions_of(view: TableView, topic: Topic, partitions: int = 0) -> dict[int, TopicPosition]:
    """Return each shard's. There are none if the table has never begun the topic."""
    stored = {n: view.state.position(n, topic.source) for n in range(view.definition.stripes)}
    return {shard: TopicPosition.of(at, partitions) for shard, at in stored.items() if at}


def furthest(offsets: Iterable[Offsets]) -> Offsets:
    return tuple(map(max, zip_longest(*offsets, fillvalue=0)))


def messages_between(start: Offsets, end: Offsets) -> list[int]:
    """Count by partition. The markers of transactions and compacted messages count too."""
    return [max(0, last - first) for first, last in zip_longest(start, end, fillvalue=0)]


def messages_left(view: TableView, topic: Topic) -> int:
    """Count the offsets before the topic's `until`. At least one is left until it has begun."""
    if topic.until is None:
        return 0
    if not (found := positions_of(view, topic).values()):
        return max(1, sum(topic.until))
    return max(sum(messages_between(at.offsets, tuple(topic.until))) for at in found)


def check_follows(topic: Topic, at: TopicPosition, state: TopicState) -> None:
    """Raise unless the topic has every message from this position on."""
    way_on = f"'headrace seek TABLE {topic.origin} --to next'"
    if at.identity != state.identity:
        is_same_cluster = at.identity.cluster == state.identity.cluster
        raise HeadraceError(
            f"{topic.origin} "
            f"{'has been made anew' if is_same_cluster else 'is in another cluster than before'}, "
            f"so the table's offsets mean nothing there. To read it from its start, run {way_on}."
        )
    for number, (offset, start, end) in enumerate(
        zip(at.offsets, state.starts, state.ends, strict=False)
    ):
        if offset < start:
            raise HeadraceError(
                f"Kafka has deleted offsets {offset:,} to {start - 1:,} of {topic.origin}, "
                f"partition {number}, before the table read them. To go on without them, run "
                f"{way_on}."
            )
        if offset > end:
            raise HeadraceError(
                f"{topic.origin}, partition {number}, ends at offset {end:,}, but the table has "
                f"read to {offset:,}, so Kafka has lost messages. To go on, run {way_on}."
            )


def offsets_from(topic: Topic, state: TopicState, where: str) -> Offsets:
    """`where` is as for the option `start_from`."""
    if where in ("earliest", "latest"):
        return state.starts if where == "earliest" else state.ends
    time_ms = int(dt.datetime.fromisoformat(where).timestamp() * 1000)
    return broker_of(topic).offsets_at(topic, state, time_ms)


def begin(view: TableView, topic: Topic, state: TopicState) -> None:
    """Fix where a table starts, for all its shards at once, unless that has been done."""

    def first(found: dict[int, TopicPosition]) -> dict[int, TopicPosition]:
        if found:
            return found
        offsets = offsets_from(topic, state, view.options.start_from)
        at = TopicPosition(state.identity, topic.mode == "patch", offsets)
        return dict.fromkeys(range(view.definition.stripes), at)

    _move(view, topic, len(state.ends), first)


class Sought(NamedTuple):
    """What a seek has done, in offsets of all partitions."""

    skipped: int
    repeated: int


def seek(view: TableView, topic: Topic, to: object, *, force: bool, how_to_force: str) -> Sought:
    """Move a table's position. A worker that is reading finds it moved, and goes on from there."""
    try:
        where = "next" if to == "next" else moment(to)
    except ValueError as expected:
        raise InvalidUsage(f"Seek to next, {expected}, not to {to!r}.") from None
    state, sought = broker_of(topic).state(topic), Sought(0, 0)
    wanted = None if where == "next" else offsets_from(topic, state, where)

    def moved(found: dict[int, TopicPosition]) -> dict[int, TopicPosition]:
        nonlocal sought
        first = TopicPosition(state.identity, False, state.starts)
        found = found or dict.fromkeys(range(view.definition.stripes), first)
        is_new_topic = any(at.identity != state.identity for at in found.values())
        spellings = (view.definition.shaping.spellings(n) for n in view.definition.sequence[:1])
        if is_new_topic and not force and any("_offset" in names for names in spellings):
            raise InvalidUsage(
                "The table's sequence is the offset, which starts again in the new topic, so its "
                f"messages would seem stale. Use a new table, or truncate it and {how_to_force}."
            )
        olds = {
            n: at.offsets if at.identity == state.identity else state.starts
            for n, at in found.items()
        }
        news = {
            shard: wanted or tuple(map(min, map(max, old, state.starts), state.ends))
            for shard, old in olds.items()
        }
        sought = Sought(
            max(sum(messages_between(olds[n], news[n])) for n in found),
            0 if wanted is None else max(sum(messages_between(wanted, olds[n])) for n in found),
        )
        if sought.repeated and (sums := view.definition.merging.aggregated("sum")) and not force:
            raise InvalidUsage(
                f"That would add {counted(sought.repeated, 'message')} to the sum {sums[0]!r} a "
                f"second time. If you mean it, {how_to_force}."
            )
        return {n: TopicPosition(state.identity, at.is_patch, news[n]) for n, at in found.items()}

    _move(view, topic, len(state.ends), moved)
    return sought


def _move(
    view: TableView,
    topic: Topic,
    partitions: int,
    to: Callable[[dict[int, TopicPosition]], dict[int, TopicPosition]],
) -> None:
    def attempt(transaction: Transaction) -> None:
        if (moved := to(found := positions_of(view, topic, partitions))) != found:
            stored = {shard: at.stored for shard, at in moved.items()}
            transaction.commit("SET POSITION", state=view.state.advanced(topic.source, stored, {}))

    transact(view, attempt)
