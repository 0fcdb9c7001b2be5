"""The columns that a table can have from a message itself, beside those of its value."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from headrace.delta.schema import TIMESTAMP
from headrace.inputs.fit.shaping.dependencies import all_reads
from headrace.inputs.formats.input_file import ReadSettings
from headrace.sources.kafka.decoding.keys import key_texts
from headrace.sources.kafka.messages import Messages

NAMES = ("_timestamp", "_partition", "_offset", "_topic", "_key")


def metadata_columns(
    messages: Messages, topic: str, settings: ReadSettings
) -> Iterator[tuple[str, pa.Array]]:
    """Yield those that the table has, or that its roles, its types or its shaping name."""
    roles = settings.roles
    named = [*roles.key, *roles.sequence, *roles.partition_by, *roles.types, *settings.schema.names]
    named += [*roles.shaping.renames, *roles.shaping.hash, *all_reads(roles.shaping)]
    named += [*roles.merging.sequence_groups, *roles.merging.aggregate]
    makers: tuple[Callable[[], pa.Array], ...] = (
        lambda: pa.array(messages.times * 1000, TIMESTAMP, mask=messages.times < 0),
        lambda: pa.array(messages.partitions, pa.int32()),
        lambda: pa.array(messages.offsets),
        lambda: pa.repeat(topic, len(messages)),
        lambda: key_texts(messages.keys),
    )
    for name, make in zip(NAMES, makers, strict=True):
        if name in map(str.lower, named):
            yield name, make()
