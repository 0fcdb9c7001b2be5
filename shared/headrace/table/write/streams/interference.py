"""What other writers have done since an attempt, so that a retry plans only the slices they met.

Looking every key up again would take so long that a busy table would win each race.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.data.parquet import read_data_file
from headrace.table.core.journal import TOMBSTONES, Segment, read_in_slices
from headrace.table.core.keys.hashing import Words, hashes_of
from headrace.table.core.state import Floor
from headrace.table.core.view import TableView
from headrace.table.journals import erased
from headrace.table.write.streams.repeats import are_among

_KEYS_MAX = 1 << 22  # With more, every slice is planned again.


@dataclass(frozen=True)
class Baseline:
    """What the plans of an attempt rest on."""

    files: Mapping[str, DataFile]
    tombstones: frozenset[Segment]
    floors: Mapping[int, Floor]
    erased: Sequence[Segment]

    @classmethod
    def of(cls, view: TableView) -> Self:
        state = view.state
        return cls(
            dict(view.snapshot.files),
            frozenset(state.segments(TOMBSTONES)),
            state.floors,
            state.segments(erased.JOURNAL),
        )


@dataclass(frozen=True)
class Interference:
    """The difference between a baseline and the latest version."""

    keys: Words  # The first words of the hashes in new files and new tombstones, ascending.
    masks: Mapping[str, BitMap | None]  # Of the files that have lost rows. None if they are gone.

    def meets(self, keys: Words, found: Mapping[str, BitMap]) -> bool:
        """`keys` ascend, and `found` has the rows that they had, by their file's path."""
        return bool(are_among(self.keys, keys).any()) or any(
            mask is None or mask.intersect(found[path])
            for path, mask in self.masks.items()
            if path in found
        )


def interference_since(baseline: Baseline, view: TableView) -> Interference | None:
    """Return None if anything may have changed."""
    with suppress(FileNotFoundError):  # Vacuum has taken one of the baseline's vectors.
        return _compare(baseline, view)
    return None


def _compare(baseline: Baseline, view: TableView) -> Interference | None:
    files, held = view.snapshot.files, sum(each.rows for each in view.state.segments(TOMBSTONES))
    # A truncate changes which records are stale, by its floor or by clearing tombstones.
    if view.state.floors != baseline.floors or held < sum(s.rows for s in baseline.tombstones):
        return None
    if view.state.segments(erased.JOURNAL) != baseline.erased:
        return None
    added = [file for path, file in files.items() if path not in baseline.files]
    segments = [each for each in view.state.segments(TOMBSTONES) if each not in baseline.tombstones]
    if sum(file.rows or 0 for file in added) + sum(each.rows for each in segments) > _KEYS_MAX:
        return None
    masks: dict[str, BitMap | None] = {}
    for path, old in baseline.files.items():
        if path not in files:
            masks[path] = None
        elif files[path].vector != old.vector:
            before, masks[path] = view.mask(old), (after := view.mask(files[path]))
            if not before.issubset(after):  # A RESTORE has brought rows back.
                return None
    words = [np.zeros(0, np.uint64)]
    for file in added:
        keys = read_data_file(view.storage, file, view.columns(view.definition.key))
        words.append(hashes_of(keys, view.definition.hash_types)[1].high)
    for segment in segments:
        words += [each["hash_high"].to_numpy() for each in read_in_slices(view.storage, segment)]
    return Interference(np.sort(np.concatenate(words)), masks)
