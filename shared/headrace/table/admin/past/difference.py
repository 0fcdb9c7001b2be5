"""Which of two sets of stored rows differ. Compaction moves rows, so their places do not say."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.vectors import to_bitmap, to_rows
from headrace.inputs.merging import START_AT
from headrace.inputs.values.arrays import Mask
from headrace.parallel import CORES, map_in_threads
from headrace.table.admin.past.columns import PastColumns
from headrace.table.core.identity import of_versions
from headrace.table.core.keys.hashing import Hashes, Words, hashes_of
from headrace.table.core.view import TableView
from headrace.table.sync.digests import digest_rows


class FileRows(NamedTuple):
    """Some rows of one file, with the columns in which it is read."""

    file: DataFile
    columns: PastColumns
    rows: BitMap


class Unmatched(NamedTuple):
    """The rows of one set that the other lacks, by file, and a word for each one's key."""

    rows: list[FileRows]
    keys: Words


def unmatched(
    view: TableView,
    ours: Sequence[FileRows],
    theirs: Sequence[FileRows],
    on_read: Callable[[int], None],
) -> tuple[Unmatched, Unmatched]:
    """Compare in today's columns. `on_read` is told of each so many rows that have been read."""
    seed = secrets.randbits(63)

    def digested(side: Sequence[FileRows]) -> Hashes:
        def of_file(each: FileRows) -> Hashes:
            found = Hashes.concatenate(list(_digests(view, each, seed)))
            on_read(len(found))
            return found

        return Hashes.concatenate(map_in_threads(of_file, side, CORES))

    first, second = digested(ours), digested(theirs)
    ordered, order = Hashes.concatenate([first, second]).sort()
    # The sort is stable, so a pair is the last of ours with some digest and the first of theirs.
    is_ours = order < len(first)
    pairs = np.flatnonzero(~ordered.firsts()[1:] & is_ours[:-1] & ~is_ours[1:])
    is_alone = np.ones(len(order), np.bool_)
    is_alone[order[pairs]] = is_alone[order[pairs + 1]] = False
    return _only(ours, first, is_alone[: len(first)]), _only(theirs, second, is_alone[len(first) :])


def _digests(view: TableView, each: FileRows, seed: int) -> Iterator[Hashes]:
    """Yield a word for each row's key, and one for all its cells."""
    definition, schema = view.definition, view.snapshot.schema
    names = view.columns(definition.key).names
    for _, rows in each.columns.stream(view, each.file, each.rows, schema, is_exact=True):
        has_key, keys = hashes_of(rows.select(names), definition.hash_types)
        if definition.merging.scd2:
            keys = of_versions(keys, rows[START_AT].filter(pa.array(has_key)))
        words = np.zeros(len(rows), np.uint64)
        words[has_key] = keys.high ^ keys.low
        yield Hashes(words, digest_rows(rows, seed))


def _only(side: Sequence[FileRows], digests: Hashes, is_kept: Mask) -> Unmatched:
    ends = np.cumsum([len(each.rows) for each in side])
    kept = (
        each._replace(rows=to_bitmap(to_rows(each.rows)[own]))
        for each, own in zip(side, np.split(is_kept, ends), strict=False)
    )
    return Unmatched([each for each in kept if each.rows], digests.high[is_kept])
