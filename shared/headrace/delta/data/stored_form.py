"""Giving rows the form that a table's data files have."""

import uuid
from collections.abc import Mapping, Sequence
from threading import Lock

import pyarrow as pa

from headrace.delta.column_mapping import (
    FIELD_ID,
    ColumnMapping,
    Identity,
    identity_of,
    physical_name,
)
from headrace.delta.constraints import Constraints, as_declared
from headrace.delta.schema import nested_types, viewed_as, with_fields


class StoredForm:
    """The names and ids under which a table stores its columns, and its hidden ones.

    It draws those of the fields that the table has yet to get. A commit must give them the same,
    so a file holds good only while the table has an equal form. Threads may share it.
    """

    def __init__(
        self,
        mapping: ColumnMapping | None,
        hidden: Sequence[pa.Field],
        *,
        keeps_names: bool = False,
    ) -> None:
        """With `keeps_names`, the physical names that it draws are the fields' own."""
        self.mapping, self.hidden = mapping, [column.name for column in hidden]
        self.max_id = mapping.max_id if mapping else 0
        self._keeps_names = keeps_names
        self._drawn: dict[tuple[str, ...], Identity] = {}
        self._lock = Lock()

    def is_like(self, other: "StoredForm") -> bool:
        return (self.mapping, self.hidden) == (other.mapping, other.hidden)

    def identified(self, schema: pa.Schema) -> pa.Schema:
        """Give every field its identity, if the table maps its columns."""
        with self._lock:
            return self.mapping.identified(schema, self._identify) if self.mapping else schema

    def physical_names(self, schema: pa.Schema) -> Mapping[str, str]:
        """Return those of some columns by their names. An unmapped table has none."""
        if self.mapping is None:
            return {}
        own = {column.name: physical_name(column) for column in self.identified(schema)}
        return self.mapping.physical_names | own

    def stored(self, rows: pa.Table, constraints: Constraints) -> pa.Table:
        if self.mapping is None and not any(map(pa.types.is_nested, rows.schema.types)):
            return rows
        fields, columns = [], []
        for field, values in zip(self.identified(rows.schema), rows.columns, strict=True):
            if pa.types.is_nested(field.type):
                if rules := constraints.get(field.name):
                    whole = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
                    values = pa.chunked_array([as_declared(whole, rules["type"])])
                values = self._stored_inside(values, field.type)
            fields.append(self._named(field.with_type(values.type), field))
            columns.append(values)
        return pa.Table.from_arrays(columns, schema=pa.schema(fields))

    def _stored_inside(self, values: pa.ChunkedArray, identified: pa.DataType) -> pa.ChunkedArray:
        def named(fields: Sequence[pa.Field], known: Sequence[pa.Field]) -> list[pa.Field]:
            return [
                self._named(field.with_type(with_fields(field.type, same.type, named)), same)
                for field, same in zip(fields, known, strict=True)
            ]

        if self.mapping:
            values = viewed_as(values, with_fields(values.type, identified, named))
        if pa.null() in nested_types(values.type):
            values = values.cast(with_fields(values.type, pa.null(), _without_voids))
        return values

    def _named(self, field: pa.Field, identified: pa.Field) -> pa.Field:
        if self.mapping is None or (identity := identity_of(identified)) is None:
            return field
        return field.with_name(identity.physical_name).with_metadata({FIELD_ID: str(identity.id)})

    def _identify(self, above: tuple[str, ...], field: pa.Field) -> Identity | None:
        if not above and field.name in self.hidden:
            return None
        if (path := (*above, field.name.lower())) not in self._drawn:
            self.max_id += 1
            name = field.name if self._keeps_names else f"col-{uuid.uuid4()}"
            self._drawn[path] = Identity(self.max_id, name)
        return self._drawn[path]


def _without_voids(fields: Sequence[pa.Field], _: object) -> list[pa.Field]:
    typed = (field for field in fields if field.type != pa.null())
    return [field.with_type(with_fields(field.type, pa.null(), _without_voids)) for field in typed]
