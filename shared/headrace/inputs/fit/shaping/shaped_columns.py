"""A batch while it is being shaped: its columns as they stand, and how to read them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.errors import MissingColumn, did_you_mean
from headrace.inputs.batch import Batch, Notation, Operation
from headrace.inputs.fit.markers import position_of
from headrace.inputs.fit.shaping.columns import Part, joined, parts_of
from headrace.inputs.fit.shaping.readings import Input
from headrace.inputs.fit.shaping.renaming import without_notes
from headrace.inputs.fit.subsets import is_made_of_values, rows_alone
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.shaping import FILE
from headrace.inputs.values.arrays import Integers, Mask, children_of, one_chunk
from headrace.inputs.values.plain_arrays import simplify
from headrace.inputs.values.python_values import NamedBy


class ShapedColumns:
    """The columns of one batch, as the steps replace, add and drop them."""

    def __init__(self, batch: Batch, schema: pa.Schema, roles: Roles, file: str | None) -> None:
        self.batch, self.file, self.count = batch, file, len(batch.rows)
        self._source, self._schema, self._roles = batch, schema, roles
        self._changed: set[str] = set()
        self.underived = {name.lower() for name in roles.shaping.derive}
        self.deletes = batch.are_deletes()

    def name_of(self, name: str) -> str | None:
        """Return the batch's column that is, or that holds, an input."""
        for candidate in (name, name.partition(".")[0]):
            if (position := position_of(candidate, self.batch)) is not None:
                return str(self.batch.rows.column_names[position])
        return None

    def values(self, name: str) -> pa.Array | None:
        """Return a column, or a field such as `address.city`, if the batch has it."""
        if (own := self.name_of(name)) is None:
            return None
        values = simplify(one_chunk(self.batch.rows[own]))
        for field in [] if own.lower() == name.lower() else name.split(".")[1:]:
            if not (parts := [found for part in parts_of(values) for found in _field(part, field)]):
                return None
            values = joined(parts, self.count)
        return values

    def has(self, name: str) -> bool:
        return position_of(name, self.batch) is not None

    def gives(self, name: str) -> Mask:
        """Return the rows that set a column, as an upsert does even if it lacks it."""
        if (own := self.name_of(name)) is None:
            return np.full(self.count, self.batch.operation is not Operation.PATCH)
        return self.batch.given.get(own, np.ones(self.count, np.bool_))

    def input(self, name: str) -> Input:
        if name.lower() == FILE:
            paths = pa.repeat(pa.scalar(self.file, pa.string()), self.count)
            return Input(name=name, values=paths, kind=pa.string(), is_declared=True)
        batch, shaping = self.batch, self._roles.shaping
        values, own = self.values(name), self.name_of(name) or name
        is_derived = own.lower() in self._changed
        # The table's type is that of the result, which says nothing of what it is made from.
        is_result = own.lower() not in self.underived and not is_among(own, shaping.hash)
        kind, is_declared = table_type(name, self._schema, self._roles)
        return Input(
            name=name,
            values=pa.nulls(self.count) if values is None else values,
            notation=Notation.TYPED if is_derived else batch.notation_of(own),
            locale=batch.locale,
            kind=(kind if is_result else None) or batch.types.get(own if self.has(name) else ""),
            is_declared=is_declared and is_result,
            is_from_path=own in batch.from_path,
            is_secret=own.lower() in shaping.secrets,
        )

    def check_has(self, name: str, reader: str, *, is_needed: bool) -> None:
        """Raise for an input that the batch lacks, unless it is safe to take that as null.

        Records leave out what is null, so a name that the table knows is no mistake in them.
        """
        if self.values(name) is not None:
            return
        source, roles, root = self._source, self._roles, name.partition(".")[0]
        if (holder := self.values(root)) is not None and holder.null_count == self.count:
            return
        is_records = any(is_made_of_values(source, column) for column in source.rows.schema)
        kind, is_declared = table_type(name, self._schema, roles)
        is_stored = kind is not None or is_among(name, self._schema.names)
        is_dropped = any(is_among(each, roles.shaping.drop) for each in (name, root))
        is_open = (
            is_among(root, self._schema.names) and not table_type(root, self._schema, roles)[0]
        )
        if is_records and (is_declared or is_stored or is_open or (is_dropped and self._schema)):
            return
        if (is_declared or is_stored) and not is_needed:
            return
        raise self.lacks(name, reader, is_optional=is_records)

    def lacks(self, name: str, reader: str, *, is_optional: bool = False) -> MissingColumn:
        fix = did_you_mean(name, self.batch.rows.column_names) or (
            "add it, or correct the expression with 'headrace alter'."
            + " If records may leave it out, declare its type." * is_optional
        )
        subject = self.batch.origin or "The batch"
        return MissingColumn(f"{subject} lacks the column {name!r}, which {reader} reads; {fix}")

    def set(self, name: str, values: pa.Array, given: Mask | None = None) -> None:
        batch, position = self.batch, position_of(name, self.batch)
        name = name if position is None else batch.rows.column_names[position]
        field = NamedBy.ALL.field(name, values.type)
        types = {other: kind for other, kind in batch.types.items() if other != name}
        # Or the text of a CSV file's result would be taken for the number that it looks like.
        if values.type == pa.string() and table_type(name, self._schema, self._roles)[0] is None:
            types[name] = pa.string()
        givens = dict(batch.given)
        if given is not None and (name in givens or not given.all()):
            givens[name] = given
        self._changed.add(name.lower())
        self.batch = replace(
            batch,
            rows=batch.rows.append_column(field, values)
            if position is None
            else batch.rows.set_column(position, field, values),
            types=types,
            given=givens,
            from_path=batch.from_path - {name},
        )

    def drop(self) -> None:
        batch, dropped = self.batch, self._roles.shaping.unstored
        kept = [n for n, name in enumerate(batch.rows.column_names) if not is_among(name, dropped)]
        self.batch = replace(
            without_notes(batch, dropped),
            # A table without columns would forget its rows.
            rows=batch.rows.select(kept) if kept else pa.table({"": pa.nulls(self.count)}),
        )

    def finished(self) -> Batch:
        """Return the batch. What its records would make by themselves is then shaped too."""
        batch, remake, schema, roles = self.batch, self.batch.remake, self._schema, self._roles
        if remake is None:
            return batch
        changed = self._changed.union(name.lower() for name in roles.shaping.unstored)
        own = [n for n, name in enumerate(batch.rows.column_names) if name.lower() in changed]
        results = Batch(rows=batch.rows.select(own))

        def remake_shaped(rows: Integers) -> pa.Table:
            made, narrowed = remake(rows), rows_alone(results, rows, schema, roles).rows
            columns = zip(made.schema, made.columns, strict=True)
            kept = [
                (field, values) for field, values in columns if field.name.lower() not in changed
            ]
            kept += zip(narrowed.schema, narrowed.columns, strict=True)
            return pa.table([values for _, values in kept], pa.schema(f for f, _ in kept))

        return replace(batch, remake=remake_shaped)


def table_type(name: str, schema: pa.Schema, roles: Roles) -> tuple[pa.DataType | None, bool]:
    """Return the type of a column or a field, if it is settled, and whether it was declared."""
    lower = name.lower()
    if any(".".join(path).lower() == lower for path in roles.learned.valueless):
        schema = pa.schema([])
    stored = dict(zip(schema.names, schema.types, strict=True))
    for is_declared, kinds in ((True, roles.types), (False, stored)):
        by_name = {each.lower(): kind for each, kind in kinds.items()}
        root, *fields = [lower] if lower in by_name else lower.split(".")
        kind = by_name.get(root, pa.null())
        for field in fields:
            children = list(kind) if pa.types.is_struct(kind) else []
            kind = next((c.type for c in children if c.name.lower() == field), pa.null())
        if kind != pa.null():
            return kind, is_declared
    return None, False


def _field(part: Part, name: str) -> Iterator[Part]:
    if pa.types.is_struct(part.values.type):
        for field, child in zip(part.values.type, children_of(part.values), strict=True):
            if field.name.lower() == name.lower():
                for rows, values in parts_of(child):
                    is_valid = np.asarray(values.is_valid())
                    yield Part(part.rows[rows][is_valid], values.drop_null())
