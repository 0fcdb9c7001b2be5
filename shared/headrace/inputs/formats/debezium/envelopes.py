"""The parts of events that are the rows of an Arrow table."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.formats.debezium import events
from headrace.inputs.formats.debezium.values.mixed import assemble, is_one_of
from headrace.inputs.values.arrays import Integers, Mask, children_of, one_chunk, to_mask


def sources_of(table: pa.Table, is_flat: bool) -> tuple[list[str], Integers]:
    """Return the names of the source tables, and for each row the position of its own."""

    def text(*paths: str) -> pa.Array:
        found = [values for path in paths if (values := values_at(table, path)).type == pa.string()]
        return pc.coalesce(*found, "") if found else pa.repeat("", len(table))

    paths = events.FLAT_SOURCE_PARTS if is_flat else [(f"source.{p}",) for p in events.SOURCE_PARTS]
    parts = [text(*each) for each in paths]
    if all(part[1:].equals(part[:-1]) for part in parts):
        return [events.source_name(part[0].as_py() for part in parts)], np.zeros(len(table), int)
    labels = pc.binary_join_element_wise(*parts, "\0").dictionary_encode()
    names = [events.source_name(name.split("\0")) for name in labels.dictionary.to_pylist()]
    return names, labels.indices.to_numpy()


def images_in(table: pa.Table) -> tuple[dict[str, pa.Array], Integers, Integers, Mask]:
    """Return the events' images, and mark those that change a row and have the image for that."""
    images, after, before = _images(values_at(table, "after"), values_at(table, "before"))
    operations = values_at(table, "op")
    deletes = is_one_of(operations, "d")
    is_usual = is_one_of(operations, events.OPERATIONS) & (np.where(deletes, before, after) >= 0)
    after[deletes] = -1
    return images, after, before, is_usual


def _images(after: pa.Array, before: pa.Array) -> tuple[dict[str, pa.Array], Integers, Integers]:
    """Return the columns of both kinds of row together, and where each event has its own."""
    pieces: dict[str, list[tuple[Integers, pa.Array]]] = {}
    places, count = [], 0
    for image in (after, before):
        place = np.full(len(image), -1)
        if pa.types.is_struct(image.type):
            rows, count = np.arange(count, count + len(image)), count + len(image)
            place = np.where(to_mask(image.is_valid()), rows, -1)
            for name, values in zip(image.type.names, children_of(image), strict=True):
                pieces.setdefault(name, []).append((rows, values))
        places.append(place)
    return {name: assemble(own, count) for name, own in pieces.items()}, places[0], places[1]


def values_at(table: pa.Table, path: str) -> pa.Array:
    first, *steps = path.split(".")
    found = table[first] if first in table.column_names else pa.nulls(len(table))
    for step in steps:
        has_it = pa.types.is_struct(found.type) and step in found.type.names
        found = (
            pc.struct_field(found, [found.type.names.index(step)])
            if has_it
            else pa.nulls(len(table))
        )
    return one_chunk(found)
