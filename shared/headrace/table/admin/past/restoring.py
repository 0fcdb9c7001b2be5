"""Restoring an earlier version's rows, in one new commit that writes only those that differ.

The rows that come back are copied. Adding their old files again would race with vacuum, and would
not work across a change of columns.
"""

import datetime as dt
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import count_rows
from headrace.delta.partitions import value_to_text
from headrace.delta.row_tracking import hidden_columns, schema_for_copies
from headrace.delta.snapshot import Snapshot
from headrace.delta.vectors import read_vector
from headrace.errors import DuplicateKeys, InvalidUsage, StorageError, VersionNotFound
from headrace.parallel import gather
from headrace.table.admin.past.columns import PastColumns
from headrace.table.admin.past.commits import version_at
from headrace.table.admin.past.difference import FileRows, Unmatched, unmatched
from headrace.table.admin.past.rewinding import Rewound
from headrace.table.admin.past.walk import oldest_readable
from headrace.table.core.documents import last_erasure
from headrace.table.core.identity import identity_columns, row_hashes
from headrace.table.core.keys.hashing import Hashes, Words
from headrace.table.core.layout import Partition, partition_of
from headrace.table.core.provenance import Provenance
from headrace.table.core.result import WriteResult
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView
from headrace.table.journals.erased import unfinished_erasures
from headrace.table.reading import check_is_not_live, snapshot_to_read
from headrace.table.write.staged_files import StagedFiles
from headrace.table.write.streams.repeats import are_among

_FILE_BYTES = 128 << 20
_STARTS_MAX = 5


class _Outdated(Exception):
    """The columns have changed or a key has been erased, so all must be compared again."""


def chosen_version(view: TableView, version: int | None, time: str | dt.datetime | None) -> int:
    if version is not None and time is None:
        return version
    if version is None and time is not None:
        return view.at_latest(lambda: version_at(view, time))
    raise InvalidUsage("Give either a version or a timestamp; 'headrace history' lists both.")


def restore(
    view: TableView,
    version: int,
    *,
    dry_run: bool = False,
    on_progress: Callable[[str], None] = lambda line: None,
) -> WriteResult:
    """Whatever is written meanwhile is undone too, so the new version has exactly those rows."""
    for _ in range(_STARTS_MAX):
        try:
            work = _Restore(view, version, on_progress)
            return view.at_latest(work.preview) if dry_run else transact(view, work.attempt)
        except _Outdated:
            continue
    raise StorageError(
        f"The columns of {view.storage.location} keep changing, so nothing was restored; try again."
    )


class _Restore:
    """One restore. After a lost race, it compares only the rows that the winner has touched."""

    def __init__(self, view: TableView, version: int, on_progress: Callable[[str], None]) -> None:
        self._view, self._on_progress = view, on_progress
        self._past = past = _restorable(view, version)
        self._basis = self._basis_now()
        self._columns = PastColumns.of(view, past)
        with self._explaining_lost_files():
            # The rows that make up that version and have not been copied, by their files' paths.
            self._wanted = {
                path: FileRows(file, self._columns, _live(view, file))
                for path, file in past.files.items()
            }
            self._check_keys()
        self._doomed: dict[str, BitMap] = defaultdict(BitMap)
        self._copies: list[DataFile] = []
        self._rewound: Rewound | None = None
        self._counts: Counter[str] = Counter()
        self._counted: Words = np.zeros(0, np.uint64)  # The keys, ascending.

    def preview(self) -> WriteResult:
        with self._explaining_lost_files():
            self._compare()
        return self._result(self._view.version)

    def attempt(self, transaction: Transaction) -> WriteResult:
        view = self._view
        view.check_writable()
        staged = [*self._copies, *(self._rewound.tombstones if self._rewound else ())]
        if not all(transaction.holds(each.path) for each in staged):
            raise _Outdated
        with self._explaining_lost_files():
            self._copy(transaction, self._compare())
        self._rewound = self._rewound or Rewound.stage(transaction, self._past, self._columns)
        files = view.snapshot.files
        doomed = ((files[path], rows) for path, rows in self._doomed.items() if path in files)
        replaced = [(file, live) for file, rows in doomed if (live := rows - view.mask(file))]
        actions = StagedFiles(transaction).stage([], replaced).actions
        result, version = self._result(view.snapshot.version + 1), self._past.version
        transaction.commit(
            "RESTORE",
            [*actions, *(file.add() for file in self._copies)],
            state=self._rewound.applied_to(view),
            details=Provenance(f"version {version}").details(result, version=str(version)),
        )
        return result

    def _basis_now(self) -> tuple[object, ...]:
        snapshot = self._view.snapshot
        return snapshot.schema, self._view.definition.key, last_erasure(snapshot)

    def _compare(self) -> list[FileRows]:
        """Note which live rows must go, and return those that must come back."""
        view, wanted = self._view, self._wanted
        if self._basis_now() != self._basis:
            raise _Outdated
        today, extra = PastColumns.of(view, view.snapshot), []
        live = {path: _live(view, file) for path, file in view.snapshot.files.items()}
        for path, rows in live.items():
            own = wanted[path].rows if path in wanted else BitMap()
            extra.append(
                FileRows(view.snapshot.files[path], today, rows - own - self._doomed[path])
            )
        missing = [w._replace(rows=w.rows - live.get(path, BitMap())) for path, w in wanted.items()]
        extra, missing = ([each for each in side if each.rows] for side in (extra, missing))
        read, total = [], sum(len(each.rows) for each in (*extra, *missing))

        def on_read(rows: int) -> None:
            read.append(rows)
            self._on_progress(f"Compared {sum(read):,} of {total:,} rows...")

        gone, back = unmatched(view, extra, missing, on_read)
        for each in gone.rows:
            self._doomed[each.file.path] |= each.rows
        # A row that has only moved is wanted where it is now.
        self._wanted = {
            path: FileRows(file, today, live[path] - self._doomed[path])
            for path, file in view.snapshot.files.items()
        }
        self._count(gone, back)
        return back.rows

    def _count(self, gone: Unmatched, back: Unmatched) -> None:
        """A key counts once, as it was first found."""
        old, new = (np.sort(side.keys) for side in (gone, back))
        old, new = (keys[~are_among(keys, self._counted)] for keys in (old, new))
        updated = int(np.count_nonzero(are_among(new, old)))
        self._counts.update(
            updated=updated, inserted=len(new) - updated, deleted=len(old) - updated
        )
        if len(fresh := np.sort(np.concatenate([old, new]))):
            self._counted = np.insert(self._counted, self._counted.searchsorted(fresh), fresh)

    def _result(self, version: int | None) -> WriteResult:
        inserted, updated, deleted = (self._counts[n] for n in ("inserted", "updated", "deleted"))
        return WriteResult(version=version, inserted=inserted, updated=updated, deleted=deleted)

    def _copy(self, transaction: Transaction, back: Sequence[FileRows]) -> None:
        view = self._view
        schema, row_ids = schema_for_copies(view.snapshot), hidden_columns(view.snapshot)
        by_partition: dict[Partition, list[FileRows]] = defaultdict(list)
        for each in back:
            by_partition[partition_of(each.file.partition_values)].append(each)
        done, total = 0, sum(len(each.rows) for each in back)
        for alike in by_partition.values():
            pieces = (
                rows
                for file, columns, wanted in alike
                for _, rows in columns.with_columns(row_ids).stream(
                    view, file, wanted, schema, is_exact=True
                )
            )
            for some in gather(pieces, lambda rows: rows.nbytes, _FILE_BYTES):
                rows = pa.concat_tables(some)
                names = view.columns(view.definition.partition_by).names
                partition = {name: value_to_text(rows[name][0].as_py()) for name in names}
                self._copies.append(transaction.stage_rows(None, rows, partition))
                self._on_progress(f"Copied {(done := done + len(rows)):,} of {total:,} rows...")

    def _check_keys(self) -> None:
        """Keys may have been doubled then: by another program, or if the key was another."""
        view, paths = self._view, self._past.files.keys()
        are_ours = None not in map(view.layout.shard_of, paths)
        if are_ours and not paths.isdisjoint(view.snapshot.files):
            return
        schema, found, count = view.columns(identity_columns(view.definition)), [], 0
        for file, columns, rows in self._wanted.values():
            count += len(rows)
            pieces = columns.stream(view, file, rows, schema, is_exact=True)
            found += [row_hashes(view.definition, keys)[1] for _, keys in pieces]
        if np.count_nonzero(Hashes.concatenate(found).sort()[0].firsts()) < count:
            raise DuplicateKeys(
                f"Version {self._past.version} of {view.storage.location} has rows whose key is "
                "null or repeats another's, so nothing was restored; choose another version."
            )

    @contextmanager
    def _explaining_lost_files(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            check_is_not_live(self._view.storage, error)
            if oldest_readable(self._view) <= self._past.version and self._rewound:
                raise _Outdated from error  # Vacuum has taken a file of a later version.
            raise _vacuumed(self._view, self._past.version) from error


def _restorable(view: TableView, version: int) -> Snapshot:
    past = snapshot_to_read(view, version)
    view.catch_up()
    if past.version < oldest_readable(view):
        raise _vacuumed(view, past.version)
    if view.at_latest(lambda: len(unfinished_erasures(view)[0])):
        raise InvalidUsage(
            f"An erase of {view.storage.location} has not finished, and a restore could bring its "
            "rows back; wait for it, or run it again if it was cut off."
        )
    return past


def _vacuumed(view: TableView, version: int) -> VersionNotFound:
    view.catch_up()
    return VersionNotFound(
        f"Files of version {version} of {view.storage.location} have been vacuumed or erased, so "
        f"nothing was restored; choose a later version. The oldest that is kept is "
        f"{oldest_readable(view)}."
    )


def _live(view: TableView, file: DataFile) -> BitMap:
    is_current = view.snapshot.files.get(file.path) is file
    mask = view.mask(file) if is_current else read_vector(view.storage, file.vector)
    return mask.flip(0, count_rows(view.storage, file))
