"""Keeping some tables registered, so that the cluster serves them whatever Redis has lost."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import cast

from redis import Redis

from headrace.cluster.core import names
from headrace.cluster.core.agenda import make_poll_due
from headrace.cluster.core.mirror import RedisMirror, is_placed, stored_routing
from headrace.cluster.core.registry import Failure, Registration, Registry
from headrace.cluster.core.transport.settings import lease_seconds, round_seconds
from headrace.cluster.inbox.inbox import SOURCE, Bookmark
from headrace.cluster.rebalance.balancing import emptied_groups
from headrace.errors import HeadraceError, InvalidUsage, TableNotFound
from headrace.sources.kafka.settings import Topic
from headrace.sources.landing.listing import Folder
from headrace.storage.storage import Storage
from headrace.table.core.view import TableView

_REOPEN_SECONDS = 5


@dataclass(frozen=True)
class Declared:
    """A table to serve. `open` creates it if need be, and is called again if it fails."""

    name: str
    open: Callable[[], TableView]
    landing: Sequence[Folder]
    format: str
    topics: Sequence[Topic] = ()


class Registrar:
    """The keeper of some tables' entries in Redis. A table that cannot open stops no other."""

    def __init__(
        self, redis: Redis, tables: Sequence[Declared], groups: int, config: str | None
    ) -> None:
        self._redis, self._registry = redis, Registry(redis)
        self._declared, self.groups, self._config = tables, groups, config
        self.mistakes: Sequence[str] = ()  # Of the file, for the cluster's status.
        self.sinks: Sequence[str] = ()  # The file's subscriptions.
        self.unheeded: list[str] = []  # What is declared without a mistake, and yet not done.
        self._unpublished_at: dict[str, float] = {}
        self._dropped: set[str] = set()  # No longer declared, but still registered.
        self._open: dict[str, tuple[Registration, TableView]] = {}
        self._unopened: dict[str, Failure] = {}
        self._definitions: dict[str, str] = {}  # Their numbers, as Redis last gave them.
        self._registered: dict[str, str] = {}  # What was stored for those that never lapse.
        self._failing: list[str] = []
        self._reopen_at = self._keep_at = self._look_at = 0.0
        self._has_started = False
        self._first_groups: set[int] = set()

    @property
    def names(self) -> list[str]:
        return [table.name for table in self._declared]

    def start(self) -> list[str]:
        """Register the tables. Return those that the file has dropped, but that have pushes."""
        self._open_the_rest()
        for table, view in self._open.values():
            self._claim_name(table, view)
        self.renew()
        self._has_started = True
        ours = (
            t.name for t in self._registry.tables() if self._config and t.config == self._config
        )
        self._dropped = set(ours).difference(self.names)
        self._unregister_dropped()
        return sorted(self._dropped)

    def declare(self, tables: Sequence[Declared], groups: int) -> None:
        """Serve these from the next renewal on. An object that was given before is left alone."""
        wanted = {table.name: table for table in tables}
        for earlier in self._declared:
            if wanted.get(earlier.name) is not earlier:
                for known in (self._open, self._unopened, self._registered, self._definitions):
                    known.pop(earlier.name, None)
        self._dropped = self._dropped.union(self.names).difference(wanted)
        self._declared, self.groups, self._reopen_at = tables, groups, 0

    def renew(self) -> None:
        if len(self._open) < len(self._declared) and time.monotonic() > self._reopen_at:
            self._open_the_rest()
        self._unregister_dropped()
        if time.monotonic() >= self._keep_at:
            self.unheeded = [*self._repointed(), *self._unpublished()]
        for subject in self.names if self._config is None else [self._config]:
            self._registry.note_mistakes(subject, [*self.mistakes, *self.unheeded])
        kept = self._keep()
        changed = {name: opened for name, opened in self._open.items() if name not in kept}
        absent = [name for name in changed if self._registry.find(name) is None]
        reasons = {name: failure.message for name, failure in self._unopened.items()}
        self._registry.note_unopened(dict.fromkeys(absent, "It is being registered.") | reasons)
        for name, (table, view) in changed.items():
            self._registered.pop(name, None)
            try:
                self._follow_definition(name, view)
                if not is_placed(table, view):
                    table = self._placed(table, view, self._registry.tables())
                    self._open[name] = table, view
                self._claim_name(table, view)
                # First, so that no producer or worker finds a table without its routing.
                is_new = self._registry.find(name) != table
                if is_new or not self._redis.exists(names.routing_key(name)):
                    RedisMirror(self._redis, table, view).send()
            except HeadraceError as error:
                self._unopened[name] = _failure(error)
            else:
                self._unopened.pop(name, None)
                self._registry.register(table := replace(table, options=view.definition.options))
                if table.lease_seconds is None:
                    self._registered[name] = table.to_json()
                if is_new:  # Its folders may be other ones.
                    make_poll_due(self._redis, name)

    def failures(self) -> list[tuple[str, Failure]]:
        if time.monotonic() >= self._look_at:
            self._failing = sorted(self._registry.with_failures(list(self._open)))
            self._look_at = time.monotonic() + round_seconds(len(self._open))
        running = (
            (n, failure) for n in self._failing for failure in self._registry.failures(n).values()
        )
        return [*self._unopened.items(), *running]

    def groups_with_shards(self) -> set[int]:
        """Of each table as it was when it was opened: a later move has found its own worker."""
        return self._first_groups

    def stop(self) -> None:
        for name in self._open if self._config is None else ():
            self._registry.unregister(name)
            self._registry.note_mistakes(name, ())

    def _repointed(self) -> list[str]:
        """A link is not followed unasked, for the old folder may have files that are still owed."""
        return [
            f"{folder.link} now leads to {target}, but {table.name} still loads "
            f"{folder.storage.location}; restart to follow the link."
            if target != folder.link
            else f"The link {folder.link} is gone, but {table.name} still loads "
            f"{folder.storage.location}; put the link back."
            for table in self._declared
            for folder in table.landing
            if (target := folder.repointed_to)
        ]

    def _unpublished(self) -> list[str]:
        keys, now = list(map(names.sink_lease_key, self.sinks)), time.monotonic()
        holders = cast(list[str | None], self._redis.mget(keys)) if keys else []
        self._unpublished_at = {
            name: self._unpublished_at.get(name, now)
            for name, holder in zip(self.sinks, holders, strict=True)
            if holder is None
        }
        return [
            f"Nothing publishes the subscription {name}; start 'headrace feed', or restart it."
            for name, since in self._unpublished_at.items()
            if now > since + lease_seconds()
        ]

    def _keep(self) -> set[str]:
        """Return the tables whose registrations stand."""
        if time.monotonic() < self._keep_at:
            return set(self._registered)
        expected = {
            name: (stored, self._definitions.get(name, ""))
            for name, stored in self._registered.items()
        }
        kept = self._registry.keep(expected)
        self._keep_at = time.monotonic() + round_seconds(len(expected))
        return kept

    def _unregister_dropped(self) -> None:
        """A table is served until the pushes that it has accepted are committed."""
        dropped = sorted(self._dropped)
        for name in self._dropped - self._registry.with_pushes(dropped) if dropped else ():
            self._registry.unregister(name)
            self._dropped.remove(name)

    def _follow_definition(self, name: str, view: TableView) -> None:
        """Beat reads the table anyway, so storage is asked only once it has seen a change."""
        number = str(self._redis.hget(names.status_key(name), "definition") or "")
        if number != self._definitions.get(name, ""):
            with suppress(HeadraceError):  # Beat reports it, and the next renewal tries again.
                view.at_latest(partial(getattr, view, "state"))
                self._definitions[name] = number
                # Its new options may be about its folders.
                make_poll_due(self._redis, name)

    def _claim_name(self, table: Registration, view: TableView) -> None:
        def has_left(location: str, table_id: str | None) -> bool:
            is_ours = table_id == table.table_id if table_id else self._has_read_inbox(table, view)
            return is_ours and _is_gone(table.table_id, location)

        self._registry.claim_name(table, has_left)

    def _has_read_inbox(self, table: Registration, view: TableView) -> bool:
        """An era's number is random, so a table that has a position in it took those pushes."""
        era = self._redis.hget(names.inbox_keys(table.name)[2], "era")
        positions = (view.state.position(n, SOURCE) for n in range(view.definition.stripes))
        return any(int(era or 0) in Bookmark.from_position(at).last for at in positions)

    def _open_the_rest(self) -> None:
        fresh = {}
        for declared in (table for table in self._declared if table.name not in self._open):
            try:
                view = declared.open()
                view.at_latest(partial(getattr, view, "state"))
            except HeadraceError as error:
                self._unopened[declared.name] = _failure(error)
            else:
                fresh[declared.name] = self._registration(declared, view), view
        registered = self._registry.tables()
        others = [table for table in registered if table.name not in fresh]
        everyone = [*others, *(table for table, _ in fresh.values())]
        earlier = {table.name: table for table in registered if table.config == self._config}
        for name, (table, view) in fresh.items():
            if self._has_started and name in earlier and earlier[name].table_id == table.table_id:
                self._open[name] = replace(table, first_owners=earlier[name].first_owners), view
            else:
                self._open[name] = self._placed(table, view, everyone), view
            self._first_groups.update(stored_routing(*self._open[name]).owners)
        self._reopen_at = time.monotonic() + _REOPEN_SECONDS

    def _placed(
        self, table: Registration, view: TableView, everyone: Sequence[Registration]
    ) -> Registration:
        """Deal a table's shards to the groups, going on from where the older tables' ended."""
        groups = sorted(set(range(self.groups)) - emptied_groups(self._redis)) or [0]
        first = sum(len(other.first_owners) for other in everyone if other.order < table.order)
        owners = [groups[(first + n) % len(groups)] for n in range(view.definition.shards)]
        return replace(table, first_owners=owners)

    def _registration(self, declared: Declared, view: TableView) -> Registration:
        return Registration(
            name=declared.name,
            location=view.storage.location,
            table_id=view.definition.id,
            created_ns=view.definition.created_ns,
            first_owners=[0] * view.definition.shards,
            landing={folder.storage.location: folder.glob for folder in declared.landing},
            format=declared.format,
            config=self._config,
            topics=[asdict(topic) for topic in declared.topics],
        )


def _is_gone(table_id: str, location: str) -> bool:
    """A location that cannot be read may still hold the table."""
    try:
        return TableView.open(Storage(location)).definition.id != table_id
    except HeadraceError as error:
        return isinstance(error, TableNotFound)


def _failure(error: HeadraceError) -> Failure:
    return Failure(message=str(error), is_transient=not isinstance(error, InvalidUsage), times=1)
