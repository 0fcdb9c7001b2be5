"""The constraints in a Delta schema that Headrace honours: NOT NULL at any depth, and VARCHAR."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

TEXT_TYPE = "__CHAR_VARCHAR_TYPE_STRING"
VARCHAR = re.compile(r"varchar\((\d+)\)")

_Faulty = npt.NDArray[np.bool_]
Constraints = Mapping[str, Mapping[str, Any]]  # The JSON of each column that has any, by its name.


def constraints_of(schema: str) -> Constraints:
    signs = '"nullable": false', 'ontainsNull": false', TEXT_TYPE
    fields = json.loads(schema)["fields"]
    return {f["name"]: f for f in fields if any(sign in json.dumps(f) for sign in signs)}


def violations(column: Mapping[str, Any], values: pa.Array) -> Iterator[tuple[_Faulty, str]]:
    """Yield the rows that break a constraint, each time with words to follow the value."""
    name = column["name"]
    yield (
        _has_null(values, column["type"], column["nullable"]),
        f"breaks NOT NULL in column {name!r}.",
    )
    if most := VARCHAR.fullmatch((column.get("metadata") or {}).get(TEXT_TYPE, "")):
        is_long = pc.greater(pc.utf8_length(values), int(most[1])).fill_null(False)
        yield np.asarray(is_long), f"is too long for column {name!r}, a {most[0]}."


def _has_null(values: pa.Array, kind: Any, is_nullable: bool) -> _Faulty:
    found = np.zeros(len(values), np.bool_) if is_nullable else np.array(values.is_null())
    if isinstance(kind, str):
        return found
    if kind["type"] == "struct":
        is_there = np.array(values.is_valid())
        for field, child in zip(kind["fields"], values.flatten(), strict=False):
            found |= is_there & _has_null(child, field["type"], field["nullable"])
        return found
    if kind["type"] == "map":
        entries = pa.ListArray.from_arrays(values.offsets, values.values)
        inner = _has_null(
            entries.flatten().flatten()[1], kind["valueType"], kind["valueContainsNull"]
        )
    else:
        entries = values
        inner = _has_null(values.flatten(), kind["elementType"], kind["containsNull"])
    lengths = pc.list_value_length(entries).fill_null(0).to_numpy()
    found[np.repeat(np.arange(len(values)), lengths)[inner]] = True
    return found


def as_declared(values: pa.Array, kind: Any) -> pa.Array:
    """Make a struct's NOT NULL fields required, or some readers refuse those of a null struct."""
    if isinstance(kind, str) or kind["type"] == "map" or len(values) == 0:
        return values
    if kind["type"] == "array":
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
        elements = as_declared(values.flatten(), kind["elementType"])
        return pa.ListArray.from_arrays(offsets, elements, mask=values.is_null())
    declared = {field["name"]: field for field in kind["fields"]}
    fields, children = [], []
    for field, child in zip(values.type, values.flatten(), strict=True):
        rules = declared.get(field.name, {"type": "", "nullable": True})
        if not rules["nullable"] and child.null_count:
            filled = pa.concat_arrays([child, pa.array([_blank(child.type)], child.type)])
            child = filled.take(np.where(child.is_null(), len(child), np.arange(len(child))))
        children.append(as_declared(child, rules["type"]))
        fields.append(pa.field(field.name, children[-1].type, rules["nullable"]))
    return pa.StructArray.from_arrays(children, fields=fields, mask=values.is_null())


def _blank(kind: pa.DataType) -> object:
    if pa.types.is_nested(kind):
        return {} if pa.types.is_struct(kind) else []
    return {pa.string(): "", pa.binary(): b"", pa.bool_(): False}.get(kind, 0)
