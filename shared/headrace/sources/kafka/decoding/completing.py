"""Completing the rows of some messages' values: with tombstones, keys and metadata.

What a message's key may stand for depends on the messages before it. So this happens as the batch
is settled, just before it is fitted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch, Located, Notation, Operation, Reject
from headrace.inputs.formats.debezium.event_roles import EventRoles
from headrace.inputs.formats.debezium.source_tables import Selection
from headrace.inputs.formats.debezium.values.mixed import are_present, as_text, pick
from headrace.inputs.formats.input_file import ReadSettings
from headrace.inputs.learned import Learned
from headrace.inputs.values.arrays import Integers
from headrace.sources.kafka.decoding.columns import (
    have,
    inputs_of_values,
    key_inputs,
    refusing,
    spelling,
    with_column,
)
from headrace.sources.kafka.decoding.filling import KeyFiller
from headrace.sources.kafka.decoding.interleaving import interleaved
from headrace.sources.kafka.decoding.keys import PLAIN, Keys, read_keys
from headrace.sources.kafka.decoding.metadata import metadata_columns
from headrace.sources.kafka.decoding.values import Values, shown
from headrace.sources.kafka.messages import Messages
from headrace.sources.kafka.registry import SchemaRegistry
from headrace.sources.kafka.settings import Topic

_ROUTED_TABLE = "__dbz__physicalTableIdentifier"  # In the keys of a topic that has several tables.
_NO_END = (
    "It is a tombstone, which has no sequence for a history to end its row at; use --sequence "
    "_timestamp, or send a delete that has one."
)
_ALL_FILTERED = (
    "No event so far is of a table that source_table names. If that is misspelt, correct it, and "
    "go back with 'headrace seek --to earliest'."
)
_UNNAMED_TOMBSTONES = (
    "Some tombstones do not say which source table they are of, so they are filtered; if no event "
    "stands for their deletes, set Debezium's delete.tombstone.handling.mode=rewrite."
)


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The `settle` of some messages' batch."""

    topic: Topic
    messages: Messages
    values: Values
    keys: Keys
    tombstones: Integers  # Those that delete a row.
    filtered: int
    settings: ReadSettings
    earlier: pa.Schema  # Of earlier batches, which a new table may not have yet.

    @classmethod
    def of(
        cls,
        topic: Topic,
        messages: Messages,
        values: Values,
        settings: ReadSettings,
        registry: SchemaRegistry,
        tombstones: Integers,
        earlier: pa.Schema,
    ) -> "Completion":
        """The keys are read now, since that may need the registry."""
        needed, roles = np.zeros(len(messages), np.bool_), EventRoles(settings)
        needed[tombstones] = True
        for part in values.parts:
            for name in key_inputs(settings):
                needed[np.asarray(part.numbers)[~have(part, spelling(part, name, roles))]] = True
        keys, filtered = read_keys(messages.keys, needed, registry), 0
        if wanted := settings.options.source_table:
            tables = as_text(pick(keys.column(_ROUTED_TABLE), tombstones)).to_pylist()
            # The topic's prefix stands where an event has its database.
            selection = Selection(wanted)
            is_ours = [t and not selection.leaves_out(t.partition(".")[2], 0) for t in tables]
            filtered, tombstones = tables.count(None), tombstones[np.array(is_ours, np.bool_)]
        return cls(
            topic=topic,
            messages=replace(messages, values=pa.nulls(len(messages))),
            values=values,
            keys=keys,
            tombstones=tombstones,
            filtered=filtered,
            settings=settings,
            earlier=earlier,
        )

    def place(self, reject: Reject) -> Reject:
        """Say where a message is, in place of its number."""
        number, messages = reject.line or 0, self.messages
        origin = f"{self.topic.origin}, partition {messages.partitions[number]}"
        return replace(reject, origin=origin, line=int(messages.offsets[number]))

    def __call__(self, given: Batch, schema: pa.Schema, learned: Learned) -> tuple[Batch, Learned]:
        parts = []
        for part in self.values.parts:
            if settle := part.settle:
                part, learned = settle(replace(part, settle=None), schema, learned)
            parts.append(part)
        known = schema or self.earlier
        if len(tombstones := self.tombstones if known else self._first_tombstones(parts)):
            parts.append(self._deletes(tombstones))
        is_patch = self.settings.mode == "patch"
        batch = interleaved(parts, Operation.PATCH if is_patch else Operation.UPSERT)
        if len(batch.rows):
            filler = KeyFiller(self.keys, self.tombstones, self.settings, known)
            batch, learned = filler.fill(self._with_metadata(batch), learned)
            batch = self._with_sequence(batch)
        elif batch.filtered and not schema:
            batch = replace(batch, notices=[*batch.notices, _ALL_FILTERED])
        if_stale = batch.if_stale
        if if_stale is not None:
            if_stale = np.array([reject and self.place(reject) for reject in if_stale], object)
        return replace(
            batch,
            origin=self.topic.origin,
            place=self.place,
            if_stale=if_stale,
            unparsed=[*batch.unparsed, *self.values.rejects, *self.values.foreign],
            filtered=batch.filtered + self.filtered,
            notices=[*given.notices, *batch.notices, *[_UNNAMED_TOMBSTONES] * bool(self.filtered)],
        ), learned

    def _first_tombstones(self, parts: Sequence[Batch]) -> Integers:
        """Before a new table's first row, one that can have no effect should choose no type."""
        firsts = [np.min(np.asarray(part.numbers)) for part in parts if len(part.rows)]
        counts = self.tombstones > min(firsts, default=len(self.messages))
        if "_timestamp" in self.settings.roles.sequence and not self._sequence_of_values():
            counts |= ~are_present(pick(self.keys.column(PLAIN), self.tombstones))
        return self.tombstones[counts]

    def _deletes(self, tombstones: Integers) -> Batch:
        def locate(rows: Integers) -> Located:
            keys = self.messages.keys.take(numbers := tombstones[rows]).to_pylist()
            return list(zip(numbers.tolist(), map(shown, keys), strict=True))

        return Batch(
            rows=pa.table({"": pa.nulls(len(tombstones))}).select([]),
            notation=Notation.JSON,
            deletes=np.ones(len(tombstones), np.bool_),
            numbers=tombstones,
            locate=locate,
        )

    def _with_metadata(self, batch: Batch) -> Batch:
        numbers, roles = np.asarray(batch.numbers), self.settings.roles
        for name, values in metadata_columns(self.messages, self.topic.name, self.settings):
            batch = with_column(batch, name, values.take(numbers), values.type)
        if roles.merging.scd2 and not roles.sequence:
            times = self.messages.times[numbers]
            batch = replace(batch, times=np.where(times < 0, -1, 1000 * times))
        return batch

    def _sequence_of_values(self) -> list[str]:
        return inputs_of_values(self.settings, self.settings.roles.sequence)

    def _with_sequence(self, batch: Batch) -> Batch:
        """A tombstone that has no sequence takes its row's, as a row of a snapshot does."""
        roles, lacked = EventRoles(self.settings), self._sequence_of_values()
        for name in (spelling(batch, wanted, roles) for wanted in lacked):
            if name not in batch.rows.column_names:  # Its rows are then rejected one by one.
                batch = with_column(batch, name, pa.nulls(len(batch.rows)), None)
        if (
            not lacked
            or not (is_tombstone := np.isin(np.asarray(batch.numbers), self.tombstones)).any()
        ):
            return batch
        if self.settings.roles.merging.scd2:
            return refusing(batch, is_tombstone, _NO_END)
        snapshots = is_tombstone if batch.snapshots is None else is_tombstone | batch.snapshots
        return replace(batch, snapshots=snapshots)
