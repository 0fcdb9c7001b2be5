"""The cells of a history's points, which records, stored rows and absorbed records hold."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from headrace.inputs.values.arrays import Integers, Mask, one_chunk, to_indices
from headrace.inputs.values.equality import are_same
from headrace.table.merge.history.points import Points
from headrace.table.merge.keyed import KeyedChanges
from headrace.table.merge.protocol import StoredRows


class Cells:
    """The cells of some sorted points. A patch fills up from the point that it followed."""

    def __init__(
        self,
        changes: KeyedChanges,
        stored: StoredRows,
        points: Points,
        earlier: Integers,
        ignored: Collection[str],
    ) -> None:
        self._changes, self._stored, self._points = changes, stored, points
        self._earlier, self._ignored = earlier, ignored
        self._sources: dict[str, tuple[pa.Array, Integers]] = {}

    def of(self, name: str, points: Integers) -> pa.Array:
        values, row = self._source(name)
        return values.take(to_indices(row[points]))

    def are_same(self, names: Collection[str], some: Integers, others: Integers) -> Mask:
        """Each column clears most of the pairs that are left, so the slow nested ones come last."""
        schema, left = self._changes.rows.schema, np.arange(len(some))
        for name in sorted(names, key=lambda name: pa.types.is_nested(schema.field(name).type)):
            if len(left):
                left = left[are_same(self.of(name, some[left]), self.of(name, others[left]))]
        same = np.zeros(len(some), np.bool_)
        same[left] = True
        return same

    def _source(self, name: str) -> tuple[pa.Array, Integers]:
        """Return all of a column's values, and which of them each point has."""
        if name not in self._sources:
            column, points, past = self._changes.rows[name], self._points, self._stored.past
            chunks, row = [*column.chunks, *self._stored.rows[name].chunks], points.row
            if name in self._ignored:
                row = points.ignored_row
                chunks += [past.absorbed.cells[name]] if past and past.absorbed.cells else []
            row = np.where(points.is_delete, -1, row)
            if (given := self._changes.given.get(name)) is not None:
                row = np.append(row, -1)[self._setters(given)]
            self._sources[name] = one_chunk(pa.chunked_array(chunks, column.type)), row
        return self._sources[name]

    def _setters(self, given: Mask) -> Integers:
        """Return for each point the one that has set a column, or -1."""
        points = self._points
        is_unset = points.is_record()
        is_unset[is_unset] = ~given[points.row[is_unset]]
        setter = np.append(np.where(is_unset, self._earlier, np.arange(len(points))), -1)
        while ((further := setter[setter]) != setter).any():
            setter = further
        return setter[:-1]
