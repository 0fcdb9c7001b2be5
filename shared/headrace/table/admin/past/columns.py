"""An earlier version's rows, in the columns that the table has today."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.column_mapping import is_mapped, renamed_as
from headrace.delta.data.parquet import stream_rows
from headrace.delta.schema import type_name
from headrace.delta.snapshot import Snapshot
from headrace.errors import InvalidInput
from headrace.inputs.fit.casting import recast
from headrace.table.core.columns.versions import todays_names
from headrace.table.core.view import TableView


@dataclass(frozen=True)
class PastColumns:
    """The columns of one version, with what each is called today."""

    schema: pa.Schema
    then: Mapping[str, pa.Field]  # By today's names. A column that came later is not among them.

    @classmethod
    def of(cls, view: TableView, snapshot: Snapshot) -> Self:
        schema, changes = snapshot.schema, view.definition.shaping.column_changes
        is_rewritten = any((change.version or 0) > snapshot.version for change in changes)
        # Physical names also show which of a struct's fields another program has renamed.
        if is_mapped(view.snapshot) and not is_rewritten:
            return cls(schema, {c.name: c for c in renamed_as(schema, view.snapshot.schema)})
        names = todays_names(view, snapshot.version, schema)
        return cls(schema, {today: schema.field(old) for old, today in names.items()})

    def stored(self, columns: pa.Schema) -> pa.Schema:
        """Return what to read from a file of that version, for some of today's columns."""
        return pa.schema(self.then[name] for name in columns.names if name in self.then)

    def with_columns(self, columns: Sequence[pa.Field]) -> Self:
        return replace(self, then={**self.then, **{column.name: column for column in columns}})

    def has(self, names: Sequence[str]) -> bool:
        return all(name in self.then for name in names)

    def stream(
        self, view: TableView, file: DataFile, rows: BitMap, columns: pa.Schema, *, is_exact: bool
    ) -> Iterator[tuple[BitMap, pa.Table]]:
        """Yield some rows of a file of that version, in pieces, with their positions."""
        for positions, piece in stream_rows(view.storage, file, self.stored(columns), rows):
            yield positions, self.as_today(piece, columns, is_exact=is_exact)

    def as_today(self, rows: pa.Table, columns: pa.Schema, *, is_exact: bool) -> pa.Table:
        """Unless it is exact, a value that does not fit its column's new type becomes null."""
        arrays = []
        for column in columns:
            if (old := self.then.get(column.name)) is None:
                arrays.append(pa.nulls(len(rows), column.type))
                continue
            values, misfits = rows[old.name], None
            if old.type != column.type:
                values, misfits = recast(values, column.type)
            if is_exact and misfits is not None and misfits.any():
                raise InvalidInput(
                    f"Column {column.name!r} had values then that do not fit its type today, "
                    f"{type_name(column.type)}; first change it back to {type_name(old.type)} "
                    "with 'headrace alter'."
                )
            arrays.append(values)
        return pa.Table.from_arrays(arrays, schema=columns)
