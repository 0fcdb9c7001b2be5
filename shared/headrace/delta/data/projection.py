"""Finding a schema's columns in one data file, and giving its rows that schema."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy.typing as npt
import pyarrow as pa

from headrace.delta.actions import DataFile
from headrace.delta.column_mapping import (
    BY_ID,
    FIELD_ID,
    all_fields,
    identity_of,
    physical_name,
)
from headrace.delta.partitions import value_from_text
from headrace.delta.row_tracking import is_hidden, stable_values
from headrace.delta.schema import viewed_as, with_fields
from headrace.errors import UnsupportedTable


class _Source(NamedTuple):
    """A column or a field of a file."""

    name: str
    type: pa.DataType  # The one that is wanted, with its fields named as the file has them.


class Projection:
    """Where a file has each column of a schema. It may be older than some, or than their names."""

    def __init__(self, file: DataFile, stored: pa.Schema, schema: pa.Schema) -> None:
        self._file, self._schema, mapping = file, schema, file.mapping
        self._by_id = mapping is not None and mapping.mode == BY_ID
        if self._by_id and stored and not any(map(_field_id, stored)):
            raise UnsupportedTable(
                f"Data file {file.path!r} has no field ids, though its table maps columns by id; "
                "write it again with the program that made the table."
            )
        self._fields = fields = list(schema)
        self._hidden = [n for n, field in enumerate(fields) if is_hidden(field)]
        # A column that comes without its identity is the one that has its name.
        if mapping and sum(not identity_of(f) for f in all_fields(schema)) > len(self._hidden):
            named = zip(fields, mapping.identified(schema), strict=True)
            fields = [own if _is_identified(own) else found for own, found in named]
        self._sources = self._find(fields, stored)
        self._partition: dict[int, str | None] = {}
        partition = file.stored_partition_values
        for number, field in enumerate(fields) if partition else ():
            if (name := physical_name(field)) in partition and not self._is_new(field):
                self._partition[number], self._sources[number] = partition[name], None

    @property
    def columns(self) -> list[str]:
        """Those that must be read from the file."""
        return [source.name for source in self._sources if source]

    @property
    def stored_names(self) -> dict[str, str]:
        """The file's names for those, by the schema's."""
        pairs = zip(self._schema.names, self._sources, strict=True)
        return {name: source.name for name, source in pairs if source}

    def align(self, rows: pa.Table, positions: range | npt.NDArray[Any]) -> pa.Table:
        """Give the schema to the rows that were read from these positions."""
        count, columns = len(positions), []
        for number, (field, source) in enumerate(zip(self._fields, self._sources, strict=True)):
            if source and (values := rows[source.name]).null_count < count:
                values = _cast(values, source.type)
                columns.append(viewed_as(values, field.type) if source.type.num_fields else values)
            elif number in self._partition:
                value = value_from_text(self._partition[number], field.type)
                columns.append(pa.repeat(value, count))
            else:
                columns.append(pa.nulls(count, field.type))
        for n in self._hidden:
            columns[n] = stable_values(self._fields[n], columns[n], self._file, positions)
        return pa.Table.from_arrays(columns, schema=self._schema)

    def _is_new(self, field: pa.Field) -> bool:
        """A field that no commit has yet must not find the values of a dropped namesake."""
        return self._file.mapping is not None and not (identity_of(field) or is_hidden(field))

    def _find(
        self, fields: Sequence[pa.Field], stored: pa.Schema | pa.StructType
    ) -> list[_Source | None]:
        names = set(stored.names)
        by_id = {_field_id(field): field.name for field in stored} if self._by_id else {}

        def find(field: pa.Field) -> _Source | None:
            kind = field.type
            if (identity := identity_of(field)) is None:
                name = None if self._is_new(field) else field.name
            else:
                name = by_id.get(b"%d" % identity.id) if self._by_id else identity.physical_name
            if name is None or name not in names or pa.types.is_null(kind):
                return None
            if kind.num_fields:
                kind = with_fields(kind, stored.field(name).type, self._inside)
            return _Source(name, kind)

        return list(map(find, fields))

    def _inside(self, fields: Sequence[pa.Field], stored: Sequence[pa.Field]) -> list[pa.Field]:
        """Arrow casts a struct by its fields' names, and makes null those that it cannot find."""
        found = zip(fields, self._find(fields, pa.struct(stored)), strict=True)
        return [
            pa.field(*(source or (f"\0{n}", own.type))) for n, (own, source) in enumerate(found)
        ]


def _is_identified(column: pa.Field) -> bool:
    return all(map(identity_of, all_fields(pa.schema([column]))))


def _field_id(stored: pa.Field) -> bytes | None:
    found: bytes | None = (stored.metadata or {}).get(FIELD_ID)
    return found


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if column.type == kind:
        return column
    if pa.types.is_dictionary(kind) and not pa.types.is_dictionary(column.type):
        column = column.cast(kind.value_type).dictionary_encode()
    return column.cast(kind)
