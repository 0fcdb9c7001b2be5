"""Filling in the key columns that values lack from their messages' keys, where that is safe."""

import difflib
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch
from headrace.inputs.formats.debezium.event_roles import EventRoles
from headrace.inputs.formats.debezium.values.mixed import are_present, as_text, assemble, pick
from headrace.inputs.formats.input_file import ReadSettings
from headrace.inputs.learned import Learned
from headrace.inputs.roles import is_among
from headrace.inputs.values.arrays import Integers, Mask, one_chunk, to_mask
from headrace.inputs.values.text_values import cast_each
from headrace.sources.kafka.decoding.columns import (
    have,
    key_inputs,
    refusing,
    spelling,
    with_column,
)
from headrace.sources.kafka.decoding.keys import PLAIN, Keys

_NO_KEY = "Neither its value nor its message's key, as text, JSON or Avro, has the key column {!r}."
_OTHER_KEYS = (
    "It has no {!r}, and its message's key cannot stand for that, since earlier messages' keys "
    "differ from their rows'. If later ones can, set trust_message_keys=true."
)
_EVENT = (
    "It seems to be a Debezium event, or to have Kafka Connect's schema; use --format debezium."
)
_MISSPELT = (
    "It has no key column {!r}; did you mean {!r}? To take the message's key for it instead, set "
    "trust_message_keys=true."
)
_FROM_MESSAGE = "The values have no {!r}, so each message's own key is taken for it."


class KeyFiller:
    """The keys of some messages, for the rows of one batch."""

    def __init__(
        self, keys: Keys, tombstones: Integers, settings: ReadSettings, schema: pa.Schema
    ) -> None:
        self._keys, self._tombstones, self._settings = keys, tombstones, settings
        self._roles, self._schema, self._is_new = EventRoles(settings), schema, not schema
        self._is_trusted = settings.options.trust_message_keys

    def fill(self, batch: Batch, learned: Learned) -> tuple[Batch, Learned]:
        """The rows that still lack a key are refused."""
        is_event = _are_events(batch) & (self._settings.format != "debezium")
        batch, is_done = self._with_derived_key(batch)
        for wanted in (inputs := key_inputs(self._settings)):
            has = have(batch, name := spelling(batch, wanted, self._roles))
            own = one_chunk(batch.rows[name]) if has.any() else pa.nulls(len(has))
            field, theirs = self._field(batch, wanted)
            is_doubted = np.zeros(len(has), np.bool_)
            if len(inputs) == 1 and PLAIN in self._keys.pieces:
                plain = self._of_rows(batch, PLAIN)
                if not self._is_trusted:
                    is_doubted, learned = _doubts(plain, own, learned)
                is_stored = not has.any() and name in self._schema.names
                plain = _like(plain, self._schema.field(name).type if is_stored else own.type)
                theirs = _filled(theirs, plain, ~are_present(theirs) & ~is_doubted)
            if (has | is_done).all():
                continue
            if self._is_new and not (has.any() or field or self._is_trusted):
                batch = self._minding_typos(batch, wanted, are_present(theirs) & ~is_event)
            filled = _filled(own, theirs, ~(has | is_event | is_done))
            # Text that looks like a time or a number is a key's text all the same.
            kind = self._keys.types.get(field or PLAIN) or (
                None if has.any() or field else pa.string()
            )
            batch = with_column(
                batch, name, filled, batch.types.get(name, kind) if self._is_new else None
            )
            lacks = ~(are_present(filled) | is_done)
            batch = refusing(batch, lacks & is_event, _EVENT)
            batch = refusing(batch, lacks & is_doubted, _OTHER_KEYS.format(wanted))
            batch = refusing(batch, lacks, _NO_KEY.format(wanted))
        return batch, learned

    def _with_derived_key(self, batch: Batch) -> tuple[Batch, Mask]:
        """A tombstone may give a derived key itself. No value shows whether a plain key is that."""
        (key, *others), done = self._settings.roles.key, np.zeros(len(batch.rows), np.bool_)
        is_derived = is_among(key, self._settings.roles.shaping.derive)
        if others or not is_derived or is_among(key, key_inputs(self._settings)):
            return batch, done
        _, theirs = self._field(batch, key)
        if self._is_trusted:
            theirs = _filled(theirs, self._of_rows(batch, PLAIN), ~are_present(theirs))
        done = are_present(theirs) & np.isin(np.asarray(batch.numbers), self._tombstones)
        values = _filled(pa.nulls(len(done)), theirs, done)
        return with_column(batch, key, values, None) if done.any() else batch, done

    def _minding_typos(self, batch: Batch, wanted: str, rows: Mask) -> Batch:
        """A misspelt key would make one row of all the messages that share a key."""
        if batch.deletes is not None and batch.deletes[rows].all():
            return batch
        names = {name.lower(): name for name in batch.rows.column_names}
        names.pop(wanted.lower(), None)
        if close := difflib.get_close_matches(wanted.lower(), names, n=1, cutoff=0.8):
            return refusing(batch, rows, _MISSPELT.format(wanted, names[close[0]]))
        notices = [_FROM_MESSAGE.format(wanted)] * bool(rows.any())
        return replace(batch, notices=[*batch.notices, *notices])

    def _field(self, batch: Batch, wanted: str) -> tuple[str | None, pa.Array]:
        names = (name for name in self._keys.pieces if self._roles.result(name) == wanted.lower())
        name = next(names, None)
        return name, self._of_rows(batch, name) if name else pa.nulls(len(batch.rows))

    def _of_rows(self, batch: Batch, name: str) -> pa.Array:
        return pick(self._keys.column(name), np.asarray(batch.numbers))


def _doubts(plain: pa.Array, own: pa.Array, learned: Learned) -> tuple[Mask, Learned]:
    """Mark the plain keys from the first one on that differs from its row's."""
    differs = to_mask(pc.not_equal(as_text(plain), as_text(own)))
    is_doubted = (np.logical_or.accumulate(differs) | learned.has_other_keys) & are_present(plain)
    return is_doubted, replace(
        learned, has_other_keys=bool(learned.has_other_keys or differs.any())
    )


def _are_events(batch: Batch) -> Mask:
    is_whole = have(batch, "op") & (have(batch, "after") | have(batch, "before"))
    return is_whole | (have(batch, "schema") & have(batch, "payload"))


def _like(plain: pa.Array, kind: pa.DataType) -> pa.Array:
    """Beside whole numbers, a key's text is one too if it can be."""
    if not (pa.types.is_integer(kind) and plain.type == pa.string()):
        return plain
    numbers = cast_each(plain, kind)
    return _filled(plain, numbers, to_mask(pc.equal(numbers.cast(pa.string()), plain)))


def _filled(values: pa.Array, others: pa.Array, rows: Mask) -> pa.Array:
    kept, taken = np.flatnonzero(~rows), np.flatnonzero(rows)
    return assemble([(kept, values.take(kept)), (taken, others.take(taken))], len(rows))
