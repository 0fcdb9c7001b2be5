"""Loading a source into a table in this process, as `headrace upsert` and `Table.load` do."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.declaration import Declaration, Rows
from headrace.errors import HeadraceError, InvalidInput, InvalidUsage
from headrace.inputs.batch import Reject
from headrace.inputs.formats.input_file import ReadSettings
from headrace.inputs.streams import is_stream
from headrace.sources.exports import Differences, chunks_of_files, chunks_of_rows, named_export
from headrace.sources.messages import MessageSource
from headrace.storage.storage import Storage
from headrace.table.admin import declare
from headrace.table.core.provenance import Provenance
from headrace.table.core.result import WriteResult, counts_of
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import default_cache_dir
from headrace.table.standalone import StandaloneWriter
from headrace.table.sync.comparison import Comparison
from headrace.table.sync.verdict import Terms, check_syncable
from headrace.table.write.ingest import IngestPolicy, ingest
from headrace.table.write.source import Source
from headrace.table.write.write import Write

# The source of each URL scheme, which is imported only when it is used. It is made from the
# locations, the table's view and the read settings. Any other scheme is taken for a file's.
SOURCES = {
    "file": "headrace.sources.files:NamedFiles",
    "kafka": "headrace.sources.kafka.opening:open_once",
}
REJECTS_RETURNED_MAX = 100

OnProgress = Callable[[Mapping[str, int]], None]


class Loaded(NamedTuple):
    """What a load did. The result has the totals and the first rejects."""

    view: TableView
    result: WriteResult
    files: int
    messages: int | None = None  # Those of a topic.


def load(
    table: str | Storage,
    locations: Sequence[str],
    declaration: Declaration,
    on_progress: OnProgress = lambda totals: None,
    *,
    force: bool = False,
    how_to_force: str = Terms.how_to_force,
) -> Loaded:
    """Write what the locations hold into a table, creating the table if it is declared.

    `on_progress` gets no totals while the input is checked, and then the totals after each commit.
    """
    mode, scheme = declaration.mode or "upsert", _scheme_of(locations)
    if force and mode != "sync":
        raise InvalidUsage("Only a sync can be forced; use the mode sync, or do not force it.")
    with _minding_memory():
        view, is_new = declare.open_or_define(table, declaration)
        settings = view.read_settings(ReadSettings(format=declaration.format, mode=mode))
        on_progress({})

        def start() -> _Tally:
            return _Tally(declare.save(view, declaration, is_new=is_new), on_progress)

        if mode != "sync":
            source = resolve_name(SOURCES[scheme])(locations, view, settings)
            if isinstance(source, MessageSource):
                return _load_messages(source, start())
            result = (tally := start()).load(
                source, IngestPolicy(commit_bytes=settings.commit_bytes, refuses_pieces=False)
            )
            return Loaded(tally.view, result, len(locations))
        check_syncable(view.definition, settings.format)
        if scheme != "file":
            raise InvalidUsage(
                f"A {scheme}:// source holds changes, not the whole table; use the mode upsert or "
                "patch."
            )
        with named_export(locations, view, settings) as files:
            subject = files[0].origin if len(files) == 1 else Terms.subject
            terms = Terms(subject=subject, is_forced=force, how_to_force=how_to_force)
            with Comparison(view, default_cache_dir(), chunks_of_files(files), terms) as comparison:
                origins = Provenance.of("files", (file.origin for file in files))
                tally, result = _write_differences(
                    comparison, start, settings.commit_bytes, origins
                )
        return Loaded(tally.view, result, len(files))


def sync(view: TableView, rows: Rows, terms: Terms) -> WriteResult:
    """Make a table equal some rows."""
    check_syncable(view.definition)
    reads_ahead = not is_stream(rows)  # A stream may belong to its thread, as SQLite's rows do.

    def read_schema() -> pa.Schema:
        return view.definition.shaping.with_old_names(view.snapshot.schema)

    with _minding_memory():
        chunks = chunks_of_rows(rows, partial(view.at_latest, read_schema))
        with Comparison(view, default_cache_dir(), chunks, terms, reads_ahead=reads_ahead) as found:
            start = partial(_Tally, view, lambda totals: None)
            return _write_differences(found, start, IngestPolicy.commit_bytes, Provenance())[1]


def _load_messages(source: MessageSource[Any], tally: "_Tally") -> Loaded:
    before = source.count_messages(tally.view)
    result = tally.load(source, source.policy)
    return Loaded(tally.view, result, 0, source.count_messages(tally.view) - before)


def _write_differences(
    comparison: Comparison, start: Callable[[], "_Tally"], commit_bytes: int, provenance: Provenance
) -> tuple["_Tally", WriteResult]:
    """An export that is refused must not even create its table, or set its options."""
    for _ in comparison.steps:
        pass
    policy = IngestPolicy(commit_bytes=commit_bytes, refuses_pieces=False)
    result = (tally := start()).load(Differences(comparison.differences, provenance), policy)
    return tally, replace(result, unchanged=sum(d.unchanged for d in comparison.differences))


@contextmanager
def _minding_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise HeadraceError(
            "Memory ran out while loading; allow the process more, and run the command again."
        ) from error


def _scheme_of(locations: Sequence[str]) -> str:
    """Return the entry of `SOURCES` that reads them. Only files can be loaded together."""
    parts = (location.partition("://") for location in locations)
    schemes = [name for name, is_url, _ in parts if is_url and name in SOURCES and name != "file"]
    if schemes and locations[1:]:
        raise InvalidUsage(
            f"Give a {schemes[0]}:// source by itself, and load the others with another command."
        )
    return schemes[0] if schemes else "file"


class _Tally:
    """A standalone writer that adds up its results."""

    def __init__(self, view: TableView, on_progress: OnProgress) -> None:
        self.view, self._on_progress = view, on_progress
        self._writer = StandaloneWriter(view)
        self._totals: Counter[str] = Counter()
        self._rejects: list[Reject] = []
        self._notices: dict[str, None] = {}
        self._nulled: dict[str, None] = {}

    def load(self, source: Source[Any], policy: IngestPolicy) -> WriteResult:
        try:
            ingest(source, self, None, policy)
        except InvalidInput as error:
            if not (loaded := self._totals.total()):
                raise
            raise type(error)(f"{error} (The first {loaded:,} rows are loaded.)") from error
        self._writer.upkeep.run_after_write(math.inf)
        counts: dict[str, Any] = self._totals
        return WriteResult(
            version=self.view.version,
            nulled_columns=tuple(self._nulled),
            rejects=tuple(self._rejects),
            notices=tuple(self._notices),
            **counts,
        )

    def write(self, write: Write) -> WriteResult:
        result = self._writer.write(write)
        self._totals.update(counts_of(result))
        self._rejects += result.rejects[: REJECTS_RETURNED_MAX - len(self._rejects)]
        self._notices |= dict.fromkeys(result.notices)
        self._nulled |= dict.fromkeys(result.nulled_columns)
        self._on_progress(self._totals)
        return result
