"""The rows that commits took away and added, as places in files, and fetching them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import count_rows, read_rows
from headrace.delta.vectors import read_vector, to_rows
from headrace.feed.commits import Commit
from headrace.inputs.values.arrays import Integers, groups_of
from headrace.parallel import map_in_threads
from headrace.storage.storage import Storage

_THREADED_BYTES_MIN = 256 << 10  # For smaller files, threads only get in each other's way.

# Some rows of each of some files.
Side = list[tuple[DataFile, BitMap]]


def sides_of(storage: Storage, commits: Iterable[Commit]) -> Iterator[tuple[Side, Side]]:
    """Yield each commit's old rows and its new rows."""
    mask_of = cache(partial(read_vector, storage))  # One commit's new vector is the next one's old.

    def live(file: DataFile | None) -> BitMap:
        if file is None:
            return BitMap()
        return mask_of(file.vector).flip(0, count_rows(storage, file))

    for commit in commits:
        old, new = [], []
        for before, after in commit.changes:
            was, now = live(before), live(after)
            old += [(before, gone)] if before and (gone := was - now) else []
            new += [(after, come)] if after and (come := now - was) else []
        yield old, new


def count(side: Side) -> int:
    return sum(len(rows) for _, rows in side)


def cut(side: Side, start: int, stop: int) -> Side:
    kept = []
    for file, rows in side:
        if start < len(rows) and stop > 0:
            kept.append((file, rows[max(start, 0) : stop]))
        start, stop = start - len(rows), stop - len(rows)
    return kept


@dataclass(frozen=True)
class Places:
    """Some rows, each as a file and a position in it."""

    files: Sequence[DataFile]
    file: Integers  # Numbers in `files`.
    row: Integers

    @classmethod
    def of(cls, side: Side) -> "Places":
        files = {file.path: file for file, _ in side}
        numbers = {path: number for number, path in enumerate(files)}
        file = np.array([numbers[file.path] for file, _ in side], np.int32)
        rows = [to_rows(rows) for _, rows in side]
        return cls(
            list(files.values()),
            file.repeat(list(map(len, rows))),
            np.concatenate([np.zeros(0, np.uint32), *rows]),
        )

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, which: Integers | slice) -> "Places":
        return Places(self.files, self.file[which], self.row[which])


def fetch(storage: Storage, places: Places, schema: pa.Schema) -> pa.Table:
    """Return the rows at these places, in their order. Each row group is decoded only once."""
    jobs = []
    source, fetched = np.empty(len(places), np.int64), 0
    for number, members in groups_of(places.file):
        rows, again = np.unique(places.row[members], return_inverse=True)
        source[members], fetched = fetched + again, fetched + len(rows)
        jobs.append((places.files[number], rows))

    def read(job: int) -> tuple[int, pa.Table]:
        return job, read_rows(storage, jobs[job][0], schema, jobs[job][1])

    is_heavy = [not storage.is_local or file.size > _THREADED_BYTES_MIN for file, _ in jobs]
    parts = dict(map_in_threads(read, np.flatnonzero(is_heavy).tolist()))
    tables = [parts[job] if job in parts else read(job)[1] for job in range(len(jobs))]
    found = pa.concat_tables(tables or [schema.empty_table()]).combine_chunks()
    return found if np.array_equal(source, np.arange(len(found))) else found.take(source)
