"""Loading a source into a table in this process, as `headrace upsert` and `Table.load` do."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from headrace.declaration import Declaration
from headrace.errors import HeadraceError, InvalidInput
from headrace.inputs.batch import Reject
from headrace.inputs.formats.input_file import ReadSettings
from headrace.storage.storage import Storage
from headrace.table.admin import declare
from headrace.table.core.result import WriteResult, counts_of
from headrace.table.core.view import TableView
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.ingest import IngestPolicy, ingest
from headrace.table.write.source import Source
from headrace.table.write.write import Write

# The source of each URL scheme, which is imported only when it is used. It is made from the
# locations, the table's view and the read settings. Any other scheme is taken for a file's.
SOURCES = {
    "file": "headrace.sources.files:NamedFiles",
}
REJECTS_RETURNED_MAX = 100

OnProgress = Callable[[Mapping[str, int]], None]


def load(
    table: str | Storage,
    locations: Sequence[str],
    declaration: Declaration,
    on_progress: OnProgress = lambda totals: None,
) -> tuple[TableView, WriteResult]:
    """Write what the locations hold into a table, creating the table if it is declared.

    The result has the totals and the first rejects. `on_progress` gets no totals while the input is
    checked, and then the totals after each commit.
    """
    try:
        view, is_new = declare.open_or_define(table, declaration)
        settings = view.read_settings(ReadSettings(format=declaration.format))
        on_progress({})
        source = _open_source(locations, view, settings)
        tally = _Tally(declare.save(view, declaration, is_new=is_new), on_progress)
        return tally.view, tally.load(source, settings.commit_bytes)
    except MemoryError as error:
        raise HeadraceError(
            "Memory ran out while loading; allow the process more, and run the command again."
        ) from error


def _open_source(locations: Sequence[str], view: TableView, settings: ReadSettings) -> Source[Any]:
    scheme, is_url, _ = locations[0].partition("://") if locations else ("", "", "")
    name = SOURCES[scheme if is_url and scheme in SOURCES else "file"]
    source: Source[Any] = resolve_name(name)(locations, view, settings)
    return source


class _Tally:
    """A standalone writer that adds up its results."""

    def __init__(self, view: TableView, on_progress: OnProgress) -> None:
        self.view, self._on_progress = view, on_progress
        self._writer = StandaloneWriter(view)
        self._totals: Counter[str] = Counter()
        self._rejects: list[Reject] = []
        self._notices: dict[str, None] = {}
        self._nulled: dict[str, None] = {}

    def load(self, source: Source[Any], commit_bytes: int) -> WriteResult:
        try:
            ingest(
                source, self, None, IngestPolicy(commit_bytes=commit_bytes, refuses_pieces=False)
            )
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
