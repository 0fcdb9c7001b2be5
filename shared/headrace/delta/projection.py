"""Finding a schema's columns in one data file, and giving its rows that schema."""

from collections.abc import Collection, Sequence
from typing import Any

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
        if mapping and not all(identity_of(f) or is_hidden(f) for f in all_fields(schema)):
            schema = mapping.identified(schema)
        partition, sources = file.stored_partition_values, self._find(list(schema), stored)
        self._partition: dict[int, str | None] = {}
        self._sources: dict[int, pa.Field] = {}  # Named as the file has them, at every depth.
        for number, (field, source) in enumerate(zip(schema, sources, strict=True)):
            if (name := physical_name(field)) in partition and not self._is_new(field):
                self._partition[number] = partition[name]
            elif source is not None:
                self._sources[number] = source

    @property
    def columns(self) -> list[str]:
        """Those that must be read from the file."""
        return [source.name for source in self._sources.values()]

    def stored_names(self, names: Collection[str]) -> set[str]:
        own = self._schema.names
        return {source.name for n, source in self._sources.items() if own[n] in names}

    def names_of(self, stored_names: Collection[str]) -> set[str]:
        own = self._schema.names
        return {own[n] for n, source in self._sources.items() if source.name in stored_names}

    def align(self, rows: pa.Table, positions: range | npt.NDArray[Any]) -> pa.Table:
        """Give the schema to the rows that were read from these positions."""
        count, columns = len(positions), []
        for number, field in enumerate(self._schema):
            source = self._sources.get(number)
            if number in self._partition:
                column = pa.repeat(value_from_text(self._partition[number], field.type), count)
            elif source is not None and rows[source.name].null_count < count:
                column = _cast(rows[source.name], source.type)
                column = column if source.type == field.type else viewed_as(column, field.type)
            else:
                column = pa.chunked_array([pa.nulls(count, field.type)])
            columns.append(
                stable_values(field, column, self._file, positions) if is_hidden(field) else column
            )
        return pa.Table.from_arrays(columns, schema=self._schema)

    def _is_new(self, field: pa.Field) -> bool:
        """A field that no commit has yet must not find the values of a dropped namesake."""
        return self._file.mapping is not None and not (identity_of(field) or is_hidden(field))

    def _find(
        self, fields: Sequence[pa.Field], stored: pa.Schema | Sequence[pa.Field]
    ) -> list[pa.Field | None]:
        by_name = {field.name: field for field in stored}
        by_id = {_field_id(field): field for field in stored} if self._by_id else {}

        def find(field: pa.Field) -> pa.Field | None:
            identity = identity_of(field)
            if identity and self._by_id:
                found = by_id.get(b"%d" % identity.id)
            else:
                found = None if self._is_new(field) else by_name.get(physical_name(field))
            if found is None or field.type == pa.null():
                return None
            if pa.types.is_nested(field.type):
                field = field.with_type(with_fields(field.type, found.type, self._inside))
            return field if field.name == found.name else field.with_name(found.name)

        return list(map(find, fields))

    def _inside(self, fields: Sequence[pa.Field], stored: Sequence[pa.Field]) -> list[pa.Field]:
        """Arrow casts a struct by its fields' names, and makes null those that it cannot find."""
        pairs = enumerate(zip(fields, self._find(fields, stored), strict=True))
        return [own.with_name(f"\0{n}") if found is None else found for n, (own, found) in pairs]


def _field_id(stored: pa.Field) -> bytes | None:
    found: bytes | None = (stored.metadata or {}).get(FIELD_ID)
    return found


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if pa.types.is_dictionary(kind) and not pa.types.is_dictionary(column.type):
        column = column.cast(kind.value_type).dictionary_encode()
    return column if column.type == kind else column.cast(kind)
