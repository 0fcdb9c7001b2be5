"""Which source tables a table takes its events from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch, Reject
from headrace.inputs.fit.subsets import rows_alone
from headrace.inputs.formats.debezium.event_roles import EventRoles
from headrace.inputs.formats.debezium.events import ADDED, Stream, is_added, unsupported
from headrace.inputs.learned import Learned
from headrace.inputs.values.arrays import Integers, Mask, groups_of

_UNNAMED = (
    "It does not name its source table, which the option source_table needs; with "
    "ExtractNewRecordState, put table in add.fields."
)
_UNNAMED_TRUNCATE = "It is a truncate that does not name its source table, so it is not applied."


@dataclass
class Selection:
    """The option `source_table`, and what it has left out of a chunk."""

    wanted: Sequence[str] | None
    filtered: int = 0
    notices: dict[str, None] = field(default_factory=dict)

    def leaves_out(self, source: str, events: int) -> bool:
        """Say whether a source table's events are filtered, and if so count them."""
        if not (self.wanted and source) or any(_agree(name, source) for name in self.wanted):
            return False
        self.filtered += events
        if any(_agree(name.lower(), source.lower()) for name in self.wanted):
            notice = f"The events of {source!r} were filtered, as source_table has another case."
            self.notices[notice] = None
        return True


def _agree(name: str, other: str) -> bool:
    """Either may leave out the database, or the schema too."""
    return f".{name}".endswith(f".{other}") or f".{other}".endswith(f".{name}")


@dataclass(frozen=True, kw_only=True)
class RowOrigin:
    """What some rows of a batch brought to it."""

    stream: Stream
    columns: Sequence[str]  # Those that any of them has.
    types: Mapping[str, pa.DataType]
    notices: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Admission:
    """Decides, in the order of the files, which of a batch's source tables the table takes."""

    origins: Sequence[RowOrigin]
    labels: Integers  # For each row, its position in `origins`.
    has_key: Mask
    names_of: Callable[[int], Sequence[str]]  # A row's own columns, at the cost of parsing it.
    roles: EventRoles
    is_chosen: bool  # By the option, which has left out the other tables already.

    def __call__(self, batch: Batch, schema: pa.Schema, learned: Learned) -> tuple[Batch, Learned]:
        labels = self.labels[: len(batch.rows)]
        sources = list(dict.fromkeys(origin.stream.source for origin in self.origins))
        numbers = np.array([sources.index(o.stream.source) for o in self.origins], np.int64)
        rows_of = {sources[number]: rows for number, rows in groups_of(numbers[labels])}
        unnamed = rows_of.pop("", labels[:0])
        # The first row from which each source table is taken.
        since = dict.fromkeys(learned.source_tables, 0)
        keyed = {source: rows[self.has_key[rows]] for source, rows in rows_of.items()}
        waiting = sorted(
            (s for s in keyed if len(keyed[s]) and s not in since), key=lambda s: keyed[s][0]
        )
        for source in waiting if self.is_chosen else waiting[: not since]:
            since[source] = int(keyed[source][0])
        columns = set(learned.source_columns)
        known = {self._own(map(str.lower, schema.names), batch), frozenset(columns)}
        shapes = set(known)
        is_taken = np.zeros(len(labels), np.bool_)
        for source in since.keys() & keyed.keys():
            is_taken[keyed[source]] = True
        whole = np.flatnonzero(is_taken if batch.deletes is None else is_taken & ~batch.deletes)

        def latest_shape(row: int) -> frozenset[str] | None:
            """Columns that the table gains only later in the batch let no one join yet."""
            earlier = whole[: whole.searchsorted(row)]
            return self._shape(self.names_of(int(earlier[-1])), batch) if len(earlier) else None

        for origin in self.origins:
            if origin.stream.source in since:
                columns |= (shape := self._shape(origin.columns, batch))
                shapes |= {shape, frozenset(columns)}
        for source in (source for source in waiting if source not in since):
            # A delete that has only its key shows nothing of its table.
            joining = (
                row
                for row in keyed[source].tolist()
                if (shape := self._shape(self.names_of(row), batch)) in shapes
                and (shape in known or shape == latest_shape(row))
                and (
                    len(shape) > self.roles.key_size
                    or batch.deletes is None
                    or not batch.deletes[row]
                )
            )
            if (row := next(joining, None)) is not None:
                since[source] = row

        # Rows that lack the key are left for the fitting to reject, which names the column.
        reasons = {
            row: _stranger(source, since)
            for source, rows in keyed.items()
            for row in rows[rows < since.get(source, len(labels))].tolist()
        }
        for source in (source for source in rows_of if since and source not in since):
            reasons |= dict.fromkeys(rows_of[source].tolist(), _stranger(source, since))
        if self.is_chosen:
            reasons |= dict.fromkeys(unnamed.tolist(), _UNNAMED)
        elif since:  # Among events that name their table, a plain row is something else.
            is_bare = np.array([origin.stream.is_bare for origin in self.origins], np.bool_)
            bare = unnamed[is_bare[labels[unnamed]] & (unnamed >= min(since.values()))]
            reasons |= dict.fromkeys(bare.tolist(), unsupported(None))
        taken = [o for o in self.origins if not since or o.stream.source in (*since, "")]
        for origin in (origin for origin in taken if origin.stream.source in since):
            columns |= self._shape(origin.columns, batch)
        batch = replace(
            batch,
            types=types_of(taken),
            notices=[*batch.notices, *(n for o in taken for n in o.notices)],
        )
        learned = replace(
            learned, source_tables=tuple(since), source_columns=tuple(sorted(columns))
        )
        return self._without(batch, reasons, schema) if reasons else batch, learned

    def _shape(self, names: Iterable[str], batch: Batch) -> frozenset[str]:
        """Return the columns of some events, as the table names them."""
        return self._own(map(self.roles.result, names), batch)

    def _own(self, names: Iterable[str], batch: Batch) -> frozenset[str]:
        """Leave out the columns that are not the source table's own, or that shaping changes."""
        roles = self.roles
        added = {roles.result(name) for name in (*batch.from_path, *roles.paths)}
        added |= {roles.result(old) for old in roles.table.shaping.renames if is_added(old)}
        own = (name for name in names if not (name in added or name.startswith(ADDED)))
        return frozenset(name for name in own if not roles.is_computed(name))

    def _without(self, batch: Batch, reasons: Mapping[int, str], schema: pa.Schema) -> Batch:
        rows = np.array(sorted(reasons))
        # An update that changes the key is two rows, and one reject.
        rejects = {
            (line, text): Reject(batch.origin, line, reasons[row], text or "")
            for row, (line, text) in zip(rows.tolist(), batch.locate(rows), strict=True)
        }
        others = [
            reject for reject in batch.unparsed if (reject.line, reject.record) not in rejects
        ]
        rest = rows_alone(
            batch, np.delete(np.arange(len(batch.rows)), rows), schema, self.roles.table
        )
        return replace(rest, unparsed=[*others, *rejects.values()])


def types_of(origins: Iterable[RowOrigin]) -> dict[str, pa.DataType]:
    """The latest schema counts, but what was text may be anything."""
    types: dict[str, pa.DataType] = {}
    for origin in origins:
        types |= {
            name: kind for name, kind in origin.types.items() if types.get(name) != pa.string()
        }
    return types


def truncate_refusal(source: str, wanted: Sequence[str] | None, taken: Sequence[str]) -> str | None:
    """Say why a truncate must not empty the table. Only its one source table's may."""
    if not source:
        return _UNNAMED_TRUNCATE
    subject = f"It truncates the source table {source!r}"
    if not wanted and source not in taken:
        return (
            f"{subject}, from which this table has taken no row, so it is not applied; name this "
            "table's source with --set source_table=NAME."
        )
    others = [name for name in (*taken, *(wanted or ())) if not _agree(name, source)]
    if others:
        return (
            f"{subject}, but this table is fed by {others[0]!r} too, and cannot tell their rows "
            "apart, so it is not applied."
        )
    return None


def _stranger(source: str, taken: Iterable[str]) -> str:
    return (
        f"It is from the source table {source!r}, whose columns are not those of "
        f"{next(iter(taken))!r}; name the tables to take with --set source_table=NAME,NAME, "
        "and load the file again."
    )
