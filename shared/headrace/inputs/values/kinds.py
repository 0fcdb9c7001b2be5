"""Families of Arrow types, whose members hold the same kind of value."""

import pyarrow as pa

types = pa.types


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    variable = (pa.binary(), pa.large_binary(), pa.binary_view())
    return kind in variable or types.is_fixed_size_binary(kind)


def is_sequence(kind: pa.DataType) -> bool:
    plain = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return bool(plain or types.is_list_view(kind) or types.is_large_list_view(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind))


def is_moment(kind: pa.DataType) -> bool:
    return bool(types.is_timestamp(kind) or types.is_date(kind))


def says_nothing(kind: pa.DataType) -> bool:
    """Null, or a struct of only such fields. Parquet cannot hold it, so it counts as null."""
    return bool(
        types.is_null(kind) or (types.is_struct(kind) and all(says_nothing(f.type) for f in kind))
    )
