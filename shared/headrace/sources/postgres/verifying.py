"""Comparing a mirrored table with its source, row by row, while both may be written.

A row that differs is excused if the mirror, in catching up with the source's snapshot, changes it.
What is left must differ in a second comparison too, since a row can come and go in between.
"""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from headrace.errors import InvalidUsage
from headrace.inputs.batch import Batch
from headrace.inputs.fit.conform import conform
from headrace.inputs.merging import END_AT
from headrace.inputs.values.json_values import to_json, to_python
from headrace.sources.postgres.decoding.batches import Converter
from headrace.sources.postgres.destination.columns import (
    differing_columns,
    has_key_of,
    wanted_columns,
)
from headrace.sources.postgres.destination.records import SOURCE_PATH, SourceRecord, read_record
from headrace.sources.postgres.relations import Relation
from headrace.sources.postgres.server.catalog import describe_tables
from headrace.sources.postgres.server.connection import Connection, connect, reporting_errors
from headrace.sources.postgres.server.publication import Publication
from headrace.sources.postgres.server.slot import mark_log, read_slot
from headrace.sources.postgres.server.snapshot import TableScan, one_snapshot
from headrace.sources.postgres.settings import Mirror
from headrace.table.core.view import TableView
from headrace.table.index.key_index import KeyIndex
from headrace.table.reading import rows_of_keys, scan
from headrace.table.sync.comparison import Comparison, ExportChunk
from headrace.table.sync.digests import digest_rows
from headrace.table.sync.verdict import Terms
from headrace.wording import counted

_KEYS_MAX = 500_000  # With more differences than this, none is excused.
_KEYS_SHOWN = 5
_CATCH_UP_SECONDS = 60
_AWAY_SECONDS = 1  # A reader lets go of its slot for a moment when it rewinds.
# By whether the source has the row, and whether the table has.
_HOW = {
    (True, True): "with other values than in the source",
    (True, False): "of the source missing",
    (False, True): "that the source lacks",
}


@dataclass
class _Round:
    """What one comparison has found."""

    problems: list[str] = field(default_factory=list)  # With the table as a whole.
    keys: dict[str, str] = field(default_factory=dict)  # Each in JSON, with how its row differs.
    more: int = 0  # Keys beyond those.
    is_mirror_live: bool = False


def source_problems(view: TableView, cache_dir: Path, url: str | None = None) -> list[str]:
    """Return how a table differs from its source. By default, that is found as the mirror did."""
    if (record := read_record(view.storage, SOURCE_PATH, SourceRecord)) is None:
        raise InvalidUsage(f"{view.storage.location} mirrors no table, so it has no source.")
    with reporting_errors(), closing(connect(url or record.url)) as connection:
        verifier = _Verifier(view, record, url or record.url, connection, cache_dir)
        found = verifier.compare()
        if (found.keys or found.problems) and found.is_mirror_live and not found.more:
            earlier, found = found.keys, verifier.compare()
            found.keys = {
                key: how for key, how in found.keys.items() if key in (earlier or found.keys)
            }
    problems = found.problems
    for how in dict.fromkeys(found.keys.values()):
        keys = [key for key, own in found.keys.items() if own == how]
        problems.append(
            f"{counted(len(keys), 'row')} {how}, such as {', '.join(keys[:_KEYS_SHOWN])}."
        )
    problems += [f"{found.more:,} more rows differ."] * bool(found.more)
    if problems and not found.is_mirror_live:
        problems[-1] += " The mirror is not running, or is far behind, so it may yet mend that."
    return problems


@dataclass(frozen=True)
class _Verifier:
    """A table, with a connection to its source."""

    view: TableView
    record: SourceRecord
    url: str
    connection: Connection
    cache_dir: Path

    def compare(self) -> _Round:
        view, found, name = self.view.reopen(), _Round(), self.record.relation.name
        view.at_latest(lambda: view.state)
        with one_snapshot(self.connection):
            mirror = Mirror(name="", url=self.url, lake="", tables=[str(name)])
            publication = Publication.read(self.connection, self.record.publication, is_ours=False)
            described = describe_tables(self.connection, mirror, publication, name).get(name)
            if described is None:
                return _Round([f"The source has no table {name}."], is_mirror_live=True)
            relation = described.relation
            found.problems = list(_column_problems(view, relation))
            condition = publication.row_filter(self.connection, relation)
            rows = TableScan(self.url, self.connection, relation, condition)
            with closing(rows.pieces()) as pieces:
                differences = (
                    [] if found.problems else self._differences(view, relation, pieces, found)
                )
        index, digests = KeyIndex(view, self.cache_dir), dict[str, int]()
        for keys, is_in_source in differences:
            digests |= (stored := _digests(view, index, keys))
            for key, is_there in zip(_spelled(keys), is_in_source, strict=True):
                if is_there or key in stored:  # Otherwise `where` has left it out.
                    found.keys[key] = _HOW[is_there, key in stored]
        if found.keys or found.problems:
            found.is_mirror_live = self._await_mirror()
            later = view.reopen()
            later.catch_up()
            if later.snapshot.schema != view.snapshot.schema:
                return _Round(
                    ["The table's columns have changed meanwhile; verify it again."], {}, 0, True
                )
            index = KeyIndex(later, self.cache_dir)
            now = {k: d for keys, _ in differences for k, d in _digests(later, index, keys).items()}
            found.keys = {k: how for k, how in found.keys.items() if digests.get(k) == now.get(k)}
        return found

    def _differences(
        self, view: TableView, relation: Relation, pieces: Iterator[pa.Table], found: _Round
    ) -> list[tuple[pa.Table, list[bool]]]:
        """Return the keys that differ, with whether the source has each."""
        converter = Converter.of(relation, view.roles, schema := view.snapshot.schema)
        key = view.columns(view.definition.key)
        chunks = (ExportChunk(Batch(rows=converter.convert(text)[0])) for text in pieces)
        kept: list[tuple[pa.Table, list[bool]]] = []

        def keep(keys: pa.Table, is_in_source: list[bool]) -> None:
            if sum(len(each) for each, _ in kept) < _KEYS_MAX:
                kept.append((keys, is_in_source))
            else:
                found.more += len(keys)

        if not (first := list(islice(chunks, 1))):
            period = [END_AT] if view.definition.merging.scd2 else []
            for rows in scan(view.storage, view.snapshot, view.columns([*key.names, *period])):
                rows = rows.filter(rows[END_AT].is_null()) if period else rows
                keep(rows.select(key.names), [False] * len(rows))
            return kept
        terms = Terms(subject="The source", is_forced=True, takes_any_rejects=True)
        with Comparison(view, self.cache_dir, chain(first, chunks), terms) as comparison:
            for _ in comparison.steps:
                pass
            if rejected := comparison.rejected.total():
                found.problems.append(
                    f"The table cannot take {counted(rejected, 'row')} of the source."
                )
            for difference in comparison.differences:
                if len((changes := conform([difference.read()], schema, view.roles)).rows):
                    keep(changes.rows.select(key.names), (~changes.deletes).tolist())
        return kept

    def _await_mirror(self) -> bool:
        """Wait until it has all that the source has now. Return False if it is not coming."""
        lsn, deadline = mark_log(self.connection), time.monotonic() + _CATCH_UP_SECONDS
        seen_at = time.monotonic()
        while time.monotonic() < min(deadline, seen_at + _AWAY_SECONDS):
            if (slot := read_slot(self.connection, self.record.slot)) and slot.process:
                seen_at = time.monotonic()
                if slot.confirmed >= lsn:
                    return True
            time.sleep(0.05)
        return False


def _column_problems(view: TableView, relation: Relation) -> Iterator[str]:
    definition = view.definition
    changed, dropped = differing_columns(view, wanted_columns(relation, definition))
    for column in changed:
        yield f"The column {column.name!r} is missing, or has another type than in the source."
    for name in dropped:
        yield f"The source lacks the column {name!r}."
    if not has_key_of(relation, definition):
        yield "The source has another primary key."


def _digests(view: TableView, index: KeyIndex, keys: pa.Table) -> dict[str, int]:
    """Return a digest of each key's row, if it has one."""
    rows = rows_of_keys(view, index, keys, view.snapshot.schema)
    return dict(
        zip(_spelled(rows.select(keys.column_names)), digest_rows(rows, 0).tolist(), strict=True)
    )


def _spelled(keys: pa.Table) -> list[str]:
    cells = zip(*(to_python(column) for column in keys.columns), strict=True)
    return [to_json(dict(zip(keys.column_names, key, strict=True))) for key in cells]
