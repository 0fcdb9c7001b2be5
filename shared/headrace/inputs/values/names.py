"""The names that would keep some reader from reading a table, and so never enter its schema."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import InvalidInput
from headrace.inputs.values.arrays import Mask, to_mask

# A column, and the struct fields below it. Lists and maps take no step.
FieldPath = tuple[str, ...]

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# Readers add columns of these names to apply deletion vectors.
_RESERVED_BY_SPARK = {"_metadata", "__delta_internal_is_row_deleted", "_tmp_metadata_row_index"}
_RESERVED_BY_DELTALAKE = "__delta_rs_file_id__"
_POLARS_PATTERN = re.compile(r"\*|\^.*\$", re.DOTALL)
_PARTITION_NAME_BYTES_MAX = 50_000  # It is a member's name in the log, where Spark has this limit.


def check_new_names(
    schema: pa.Schema, stored: pa.Schema | None = None, partition_by: Sequence[str] = ()
) -> None:
    """Raise if a reader could not handle a name that the stored schema does not have already."""
    for path, fault in unreadable_names(schema, stored or pa.schema([]), partition_by):
        raise InvalidInput(f"A table cannot have {describe_name(path, fault)}")


def describe_name(path: FieldPath, fault: str) -> str:
    column, field = (f"{name[:60]!r}{'...' * (len(name) > 60)}" for name in (path[0], path[-1]))
    named = f"the field {field} of column {column}" if path[1:] else f"the column {column}"
    return f"{named}, whose name {fault}; rename it."


def unreadable_names(
    schema: pa.Schema, stored: pa.Schema, partition_by: Sequence[str]
) -> Iterator[tuple[FieldPath, str]]:
    """Yield each new column or field that a reader could not handle, with words that say why."""
    known, paths = set(paths_in(pa.struct(stored))), list(paths_in(pa.struct(schema)))
    dotted_fields = {".".join(path) for path in paths if path[1:]}
    partitions = {name.lower() for name in partition_by}
    for path in (path for path in paths if path not in known):
        name = path[-1]
        if path[1:]:
            fault, has_twin = _field_fault(name), (".".join(path),) in known
        else:
            fault, has_twin = column_fault(name), name in dotted_fields
            fault = fault or (_partition_fault(name) if name.lower() in partitions else None)
        if fault or has_twin:
            yield path, fault or f"makes {'.'.join(path)!r} mean two things to ClickHouse"


def column_fault(name: str) -> str | None:
    if name.lower() in _RESERVED_BY_SPARK:
        return "is reserved by Spark"
    return "is reserved by deltalake" if name == _RESERVED_BY_DELTALAKE else _text_fault(name)


def _field_fault(name: str) -> str | None:
    return "is reserved by ClickHouse" if name == "null" else _text_fault(name)


def _text_fault(name: str) -> str | None:
    if _NOT_TEXT.search(name):
        return "holds a NUL or is not valid Unicode"
    return None if name else "is empty"


def _partition_fault(name: str) -> str | None:
    if len(name.encode()) > _PARTITION_NAME_BYTES_MAX:
        return "is too long for Spark in a partition column"
    is_pattern = _POLARS_PATTERN.fullmatch(name)
    return "is a pattern to Polars in a partition column" if is_pattern else None


def arrow_name(name: str) -> str:
    """Arrow cannot hold a lone surrogate. A NUL stands in for it, and is refused in its turn."""
    return _NOT_TEXT.sub("\0", name)


def paths_in(kind: pa.DataType, above: FieldPath = ()) -> Iterator[FieldPath]:
    if pa.types.is_struct(kind):
        for field in kind:
            yield (path := (*above, field.name))
            yield from paths_in(field.type, path)
    elif pa.types.is_map(kind):
        yield from paths_in(kind.key_type, above)
        yield from paths_in(kind.item_type, above)
    elif pa.types.is_list(kind):
        yield from paths_in(kind.value_type, above)


def rows_with_value(values: pa.Array, fields: FieldPath) -> Mask:
    """Return the rows of a column that have a value at the end of these fields."""
    kind = values.type
    if not fields:
        return to_mask(values.is_valid())
    if pa.types.is_struct(kind) and (position := kind.get_field_index(fields[0])) >= 0:
        return rows_with_value(pc.struct_field(values, [position]), fields[1:])
    found = np.zeros(len(values), np.bool_)
    if pa.types.is_list(kind):
        owners = pc.list_parent_indices(values).to_numpy()
        found[owners[rows_with_value(values.flatten(), fields)]] = True
    return found
