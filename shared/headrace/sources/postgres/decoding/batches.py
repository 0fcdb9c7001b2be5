"""Rows of text as a batch in a table's types, with a reject for each value that was altered."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from headrace.delta.schema import type_name
from headrace.inputs.batch import Reject
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.values.arrays import Mask, one_chunk
from headrace.sources.postgres.decoding.values import convert, delta_type
from headrace.sources.postgres.relations import Relation

# For a column in a batch. A column that is `infinity` in most rows would double the table.
_LOSSES_MAX = 100

Losses = list[tuple[int, Reject]]  # Each after its row.


@dataclass(frozen=True)
class Converter:
    """The way from one relation's text to one table's values."""

    relation: Relation
    schema: pa.Schema  # By the source's names.
    dropped: frozenset[str]

    @classmethod
    def of(cls, relation: Relation, roles: Roles, stored: Iterable[pa.Field] = ()) -> "Converter":
        """A type that the user has declared is read from the text, where that keeps more.

        So is a column that a history has as text, because its past fits nothing else.
        """
        declared = {name.lower(): kind for name, kind in roles.types.items()}
        for kept in stored if roles.merging.scd2 else ():
            is_made = is_among(kept.name, [*roles.shaping.derive, *roles.shaping.hash])
            if kept.type == pa.string() and not is_made:
                declared[kept.name.lower()] = kept.type
        fields, dropped = [], {name.lower() for name in roles.shaping.unstored}
        for column in relation.columns:
            kind = delta_type(column, is_key=column.name in relation.key)
            wanted = declared.get(roles.shaping.renamed(column.name).lower(), kind)
            is_number = pa.types.is_decimal(wanted) or wanted == pa.float64()
            is_numeric = column.base == "numeric" and not column.is_array
            is_read = wanted == pa.string() or (is_numeric and is_number)
            fields.append((column.name, wanted if is_read else kind))
        unstored = (n for n, _ in fields if roles.shaping.renamed(n).lower() in dropped)
        return cls(relation, pa.schema(fields), frozenset(unstored))

    def convert(self, text: pa.Table) -> tuple[pa.Table, Losses]:
        columns, losses = [], []
        for field in self.schema:
            values, is_altered = convert(one_chunk(text[field.name]), field.type)
            if is_altered is not None and is_altered.any() and field.name not in self.dropped:
                fate = "so the row is written with the nearest value, or null"
                if field.name in self.relation.key:  # Two keys must never become one.
                    values, fate = pc.if_else(is_altered, None, values), "so the row has no key"
                reason = (
                    f"A value of {field.name!r} does not fit {type_name(field.type)}, {fate}. To "
                    "keep such values, declare the column a string."
                )
                losses += self.losses(text, field.name, is_altered, reason)
            columns.append(values)
        return pa.Table.from_arrays(columns, schema=self.schema), losses

    def losses(self, text: pa.Table, name: str, rows: Mask, reason: str) -> Losses:
        """Each record has the row's key, and the value as the source spells it."""
        found = np.flatnonzero(rows)
        shown, others = found[:_LOSSES_MAX], len(found) - _LOSSES_MAX
        records = text.select(list(dict.fromkeys([*self.relation.key, name]))).take(shown)
        reasons = [reason] * len(shown)
        reasons[-1] += f" {others:,} more rows of this batch are alike." if others > 0 else ""
        origin = str(self.relation.name)
        return [
            (row, Reject(origin, row + 1, why, json.dumps(record, ensure_ascii=False)))
            for row, why, record in zip(shown.tolist(), reasons, records.to_pylist(), strict=True)
        ]


def read_copied(content: bytes | bytearray, names: list[str]) -> pa.Table:
    """Parse what `COPY` gives as CSV, after a first line that is passed over.

    Without that line, Arrow would take a first value's U+FEFF for a byte order mark.
    """
    return pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(content)),
        pyarrow.csv.ReadOptions(
            column_names=names, skip_rows=1, block_size=len(content) + 1, use_threads=False
        ),
        # With one block, a line end in quotes needs no search for a place to cut.
        pyarrow.csv.ParseOptions(ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
            check_utf8=False,  # The server has.
        ),
    )
