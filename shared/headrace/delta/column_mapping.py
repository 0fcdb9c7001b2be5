"""Column mapping: data files know a field by an id and a physical name, which never change.

Both travel in the Arrow field's metadata. So a field that is given another name is the same field,
and a schema of any version reads the right values from a file of any other.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import pyarrow as pa

from headrace.delta.schema import (
    DELTA_METADATA,
    PHYSICAL_NAME,
    delta_metadata,
    nested_types,
    schema_from_json,
    with_fields,
    without_metadata,
)

if TYPE_CHECKING:
    from headrace.delta.snapshot import Snapshot

MODE = "delta.columnMapping.mode"
MAX_ID = "delta.columnMapping.maxColumnId"
BY_NAME, BY_ID = "name", "id"
FIELD_ID = b"PARQUET:field_id"
_ID = "delta.columnMapping.id"


class Identity(NamedTuple):
    """What a field is known by, whatever it is called."""

    id: int
    physical_name: str


# Gives an identity to a field that the table lacks. It is passed the physical names above it.
Identify = Callable[[tuple[str, ...], pa.Field], Identity | None]


@dataclass(frozen=True, kw_only=True)
class ColumnMapping:
    """A mapped table's columns at one version."""

    mode: str = BY_NAME
    max_id: int = 0
    schema_json: str = '{"type":"struct","fields":[]}'
    partition_columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> Self | None:
        settings = metadata.get("configuration") or {}
        if (mode := mode_of(settings)) is None:
            return None
        schema, noted = metadata["schemaString"], settings.get(MAX_ID, "")
        ids = (column_id(field) or 0 for field in all_fields(schema_from_json(schema)))
        return cls(
            mode=mode,
            max_id=max([int(noted) if noted.isdecimal() else 0, *ids]),
            schema_json=schema,
            partition_columns=tuple(metadata["partitionColumns"]),
        )

    @cached_property
    def schema(self) -> pa.Schema:
        return schema_from_json(self.schema_json)

    @cached_property
    def is_complete(self) -> bool:
        return all(map(identity_of, all_fields(self.schema)))

    @cached_property
    def physical_names(self) -> dict[str, str]:
        """Those of the columns, by their names."""
        return {column.name: physical_name(column) for column in self.schema}

    @cached_property
    def _names(self) -> dict[str, str]:
        return {physical: name for name, physical in self.physical_names.items()}

    def to_physical(self, partition: Mapping[str, str | None]) -> dict[str, str | None]:
        return {self.physical_names.get(name, name): text for name, text in partition.items()}

    def to_logical(self, partition: Mapping[str, str | None]) -> dict[str, str | None]:
        return {self._names.get(name, name): text for name, text in partition.items()}

    def identified(self, schema: pa.Schema, new: Identify = lambda *_: None) -> pa.Schema:
        """Give each field the identity of the table's field that it stands for.

        That is the one with its own identity, or else the one with its name.
        """
        return pa.schema(_identified(list(schema), list(self.schema), (), new))


def mode_of(settings: Mapping[str, str]) -> str | None:
    mode = (settings.get(MODE) or "none").lower()
    return None if mode == "none" else mode


def is_mapped(snapshot: "Snapshot") -> bool:
    return snapshot.mapping is not None


def identity_of(field: pa.Field) -> Identity | None:
    metadata = field.metadata
    return _parse_identity(metadata.get(DELTA_METADATA)) if metadata else None


def column_id(field: pa.Field) -> int | None:
    identity = identity_of(field)
    return identity.id if identity else None


def physical_name(field: pa.Field) -> str:
    """Return the name that data files and the log's statistics have for a field."""
    identity = identity_of(field)
    return identity.physical_name if identity else str(field.name)


def with_identity(field: pa.Field, identity: Identity | None) -> pa.Field:
    if identity == identity_of(field):
        return field
    if identity is None:
        return without_metadata(field, {_ID, PHYSICAL_NAME})
    noted = delta_metadata(field) | {_ID: identity.id, PHYSICAL_NAME: identity.physical_name}
    return field.with_metadata((field.metadata or {}) | {DELTA_METADATA: json.dumps(noted)})


def without_identities(schema: pa.Schema) -> pa.Schema:
    return ColumnMapping().identified(schema) if has_identities(schema) else schema


def has_identities(schema: pa.Schema) -> bool:
    return any(map(identity_of, all_fields(schema)))


def all_fields(schema: pa.Schema) -> list[pa.Field]:
    """Return the columns, and the fields of the structs in them."""
    kinds = nested_types(pa.struct(list(schema)))
    structs = [kind for kind in kinds if pa.types.is_struct(kind) or pa.types.is_map(kind)]
    # A map's entries pass for a struct, which comes straight after it.
    pairs = zip([pa.null(), *structs], structs, strict=False)
    return [f for above, s in pairs if not any(map(pa.types.is_map, (above, s))) for f in s]


def renamed_as(earlier: pa.Schema, later: pa.Schema) -> pa.Schema:
    """Return the fields of an earlier schema that a later one still has, by their later names."""

    def renamed(old: Sequence[pa.Field], new: Sequence[pa.Field]) -> list[pa.Field]:
        # Once a table is no longer mapped, only the names are left to go by.
        key = physical_name if any(map(identity_of, new)) else lambda field: field.name
        now = {key(field): field for field in new}
        kept = ((field, now[key(field)]) for field in old if key(field) in now)
        return [
            with_identity(
                field.with_name(same.name).with_type(with_fields(field.type, same.type, renamed)),
                identity_of(field) or identity_of(same),
            )
            for field, same in kept
        ]

    return pa.schema(renamed(list(earlier), list(later)))


@lru_cache(maxsize=16_384)
def _parse_identity(metadata: bytes | None) -> Identity | None:
    noted = json.loads(metadata or "{}")
    has_both = _ID in noted and PHYSICAL_NAME in noted
    return Identity(int(noted[_ID]), noted[PHYSICAL_NAME]) if has_both else None


def _identified(
    fields: Sequence[pa.Field], known: Sequence[pa.Field], above: tuple[str, ...], new: Identify
) -> list[pa.Field]:
    by_identity = {identity: field for field in known if (identity := identity_of(field))}
    claimed = set(map(identity_of, fields))
    by_name = {f.name.lower(): f for own, f in by_identity.items() if own not in claimed}

    def identify(field: pa.Field) -> pa.Field:
        own = identity_of(field)
        same = by_identity[own] if own in by_identity else by_name.get(field.name.lower())
        field = with_identity(field, new(above, field) if same is None else identity_of(same))
        if not pa.types.is_nested(field.type):
            return field
        path = (*above, physical_name(field))
        other = pa.null() if same is None else same.type
        return field.with_type(
            with_fields(field.type, other, lambda own, theirs: _identified(own, theirs, path, new))
        )

    return list(map(identify, fields))
