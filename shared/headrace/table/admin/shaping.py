"""Declaring how a table shapes its input, and changing that."""

from collections.abc import Iterator

from headrace.declaration import DeclaredShaping
from headrace.inputs.shaping import Shaping
from headrace.table.core.definition import Definition, column_names


def with_shaping(definition: Definition, given: DeclaredShaping) -> Definition:
    """Return the definition with the steps that are given, or raise for a mistake in them."""
    from dataclasses import replace

    return replace(
        definition,
        shaping=Shaping(
            rename=dict(given.rename or {}),
            derive=dict(given.derive or {}),
            where=given.where,
            hash=column_names("hash", given.hash),
            drop=column_names("drop", given.drop),
        ),
    )


def shaping_differences(stored: Shaping, wanted: Shaping) -> Iterator[str]:
    if stored != wanted:
        yield "other shaping"
