"""What events mean: the upserts and deletes that they stand for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.formats.debezium.event_roles import EventRoles
from headrace.inputs.formats.debezium.events import (
    ADDED,
    FLAT_DELETED,
    FLAT_OPERATION,
    OPERATIONS,
    TEXT_PLACEHOLDERS,
    Events,
    Stream,
    unsupported,
)
from headrace.inputs.formats.debezium.values.connect_types import UNTYPED
from headrace.inputs.formats.debezium.values.losses import Converted, Loss, Losses
from headrace.inputs.formats.debezium.values.mixed import (
    are_present,
    as_text,
    is_one_of,
    pick,
    where,
)
from headrace.inputs.values.arrays import Integers, Mask, to_mask
from headrace.inputs.values.kinds import is_moment
from headrace.inputs.values.text_values import matches

_IN_SNAPSHOT = ("true", "first", "first_in_data_collection", "last_in_data_collection", "last")
# What stands for a NOT NULL column in a delete that has only its key. AA== is a decimal's zero.
_EPOCH = r"1970-01-01([T ]00:00(:00(\.0+)?)?(Z|[-+]00(:?00)?)?)?"
_BLANK = rf"|[-0.]*0|false|AA==|\{{\}}|{_EPOCH}"
# The deletes of these connectors always have the whole row.
_WHOLE_DELETES = ("mysql", "mariadb", "sqlserver", "headrace")
MAY_LACK_SEQUENCE = (
    "It deletes nothing, but may be by key alone, with a default as its sequence; "
    "keep the events' schemas, or use --sequence source.lsn."
)
_NO_SEQUENCE = (
    "It deletes by key alone, so it has no sequence; use REPLICA IDENTITY FULL at the source, or "
    "--sequence source.lsn."
)
_NOTICES = {
    Loss.ROUNDED: "Column {name!r} has values with more digits than it holds, which were rounded; "
    "declare it as string to keep them.",
    Loss.INFINITE: "Column {name!r} has infinite values, which were stored as the start of the "
    "year 1 or the end of 9999.",
}


@dataclass(frozen=True, kw_only=True)
class RowChanges:
    """The upserts and deletes of some events. An update that changes the key is one of each."""

    stream: Stream
    numbers: Integers  # Those of their events.
    columns: Mapping[str, pa.Array]
    types: Mapping[str, pa.DataType]
    deletes: Mask
    snapshots: Mask
    doubtful: Mask  # Deletes whose sequence may be a column's default.
    kept: Mapping[str, Mask]  # For some columns, the rows that leave the stored value alone.
    names: Sequence[str]  # Those of the first row.
    reasons: Mapping[int, str]  # For the events that are rejected, or applied with a loss.
    notices: Sequence[str]


def changes_of(events: Events, roles: EventRoles) -> RowChanges:
    return _Meaning(events, roles).changes()


class _Meaning:
    """An interpreter of some events, which finds their row changes and their rejects."""

    def __init__(self, events: Events, roles: EventRoles) -> None:
        self._events, self._roles = events, roles
        self._stored = {c.name.lower(): c.type for c in roles.schema if c.type != pa.null()}
        self._declared = {name.lower(): kind for name, kind in roles.types.items()}
        self._fields = events.fields
        self._images = {n: values for n, values in events.images.items() if not self._is_mark(n)}
        self._keys = [name for name in self._images if roles.is_key(name)]
        self._sequence = [name for name in self._images if roles.is_sequence(name)]
        self._reasons: dict[int, str] = {}

    def changes(self) -> RowChanges:
        events = self._events
        operations = self._operations()
        is_delete = operations == "d"
        own = np.where(is_delete & (not events.stream.is_flat), events.before, events.after)
        is_sound = operations != ""
        is_blank, is_doubtful = self._lack_their_sequence(own, is_delete)
        self._reject(is_blank, _NO_SEQUENCE)
        is_sound &= ~is_blank
        is_moved = self._change_their_key((operations == "u") & (events.before >= 0))

        # For each change, its event. Where there are two, the first deletes the old key.
        event = np.repeat(np.arange(len(own)), is_sound * (1 + is_moved))
        is_old_key = np.append(event[1:] == event[:-1], False)[: len(event)]
        deletes = is_delete[event] | is_old_key
        is_new_key = ((operations == "c") | is_moved)[event] & ~deletes
        columns, kept, losses = {}, {}, {}
        for name, values in self._images.items():
            rows = own[event]
            if name in self._keys:
                rows = np.where(is_old_key, events.before[event], rows)
            elif name not in self._sequence:
                rows = np.where(deletes, -1, rows)
            if (is_absent := np.append(_are_placeholders(values), False))[rows].any():
                # A value that stays with the old key may be in the row before the update.
                is_known = np.append(are_present(values), False) & ~is_absent
                earlier = np.where(is_moved[event], events.before[event], -1)
                kept[name] = is_absent[rows] & ~is_known[earlier]
                rows = np.where(kept[name], -1, np.where(is_absent[rows], earlier, rows))
            converted = self._convert(name, rows)
            if converted.values.type != pa.null() or name in events.names or name in kept:
                columns[name], losses[name] = converted
        for name in self._roles.paths:
            if self._roles.result(name) not in map(self._roles.result, columns):
                columns[name] = pick(events.envelope.get(name, pa.nulls(len(own))), event)

        is_good = ~np.isin(event, event[self._misfits(event, losses)])
        self._report_losses(event, is_good, losses, {n: k & is_new_key for n, k in kept.items()})
        good = np.flatnonzero(is_good)
        return RowChanges(
            stream=events.stream,
            numbers=events.numbers[event[good]],
            columns=columns if is_good.all() else {n: pick(v, good) for n, v in columns.items()},
            types={n: kind.arrow for n, kind in self._fields.items() if kind.arrow is not None},
            deletes=deletes[good],
            snapshots=(operations == "r")[event[good]] & self._is_ordered_by_position(),
            doubtful=is_doubtful[event[good]],
            kept={name: rows[good] for name, rows in kept.items()},
            names=events.names,
            reasons=self._reasons,
            notices=[
                notice.format(name=name)
                for name, found in losses.items()
                for loss, notice in _NOTICES.items()
                if (found[good] & loss).any()
            ],
        )

    def _is_mark(self, name: str) -> bool:
        """A flat event's operation is not stored, unless the table has asked for it."""
        is_wanted = self._roles.is_fixed(name) or name in self._stored or name in self._declared
        is_wanted |= self._roles.result(name) != name.lower()
        is_mark = self._events.stream.is_flat and name in (FLAT_OPERATION, FLAT_DELETED)
        return is_mark and not is_wanted

    def _operations(self) -> npt.NDArray[np.str_]:
        """Return each event's letter, or nothing for one that is rejected."""
        events = self._events

        def added(name: str) -> pa.Array:
            values = events.images.get(name, pa.nulls(0))
            return as_text(
                pick(values, events.after) if len(values) else pa.nulls(len(events.after))
            )

        given = added(FLAT_OPERATION) if events.stream.is_flat else as_text(events.envelope["op"])
        positions = pc.index_in(given, pa.array(OPERATIONS)).fill_null(-1).to_numpy()
        letters: npt.NDArray[np.str_] = np.array([*OPERATIONS, ""])[positions]
        if events.stream.is_flat:
            is_read = is_one_of(added("__snapshot"), [*_IN_SNAPSHOT, "incremental"])
            is_read |= is_one_of(added("__source_snapshot"), [*_IN_SNAPSHOT, "incremental"])
            letters = np.where(are_present(given), letters, np.where(is_read, "r", "u"))
            is_deleted = is_one_of(pc.utf8_lower(added(FLAT_DELETED)), ["true", "1"])
            letters[is_deleted & (letters != "")] = "d"
        for event in np.flatnonzero(letters == "").tolist():
            self._reasons[int(events.numbers[event])] = unsupported(given[event].as_py())
        return letters

    def _reject(self, rejected: Mask | Integers, reason: str) -> None:
        self._reasons |= dict.fromkeys(self._events.numbers[rejected].tolist(), reason)

    def _is_ordered_by_position(self) -> bool:
        """A snapshot gives all its rows one position, while a row's own sequence is still true."""
        if self._events.stream.is_flat:
            return bool(self._sequence) and all(n.startswith(ADDED) for n in self._sequence)
        return not self._sequence and self._roles.is_sequence_in_envelope

    def _lack_their_sequence(self, own: Integers, is_delete: Mask) -> tuple[Mask, Mask]:
        """Find the deletes whose sequence is a blank, and those in which it may be a default."""
        (found, doubtful), rows = np.zeros((2, len(own)), np.bool_), own[is_delete]
        is_flat = self._events.stream.is_flat
        columns = [n for n in self._images if n not in self._keys]
        columns = [name for name in columns if not (is_flat and name.startswith(ADDED))]
        sequence = [name for name in columns if name in self._sequence]
        if not (sequence and len(rows)) or self._events.stream.connector in _WHOLE_DELETES:
            return found, doubtful
        blanks = {name: self._are_blank(name, rows) for name in columns}
        # A sequence that is derived from several columns needs only one of them.
        for inputs in filter(None, self._roles.sequence_among(sequence)):
            lacks, doubts = zip(*(self._lack_value(n, rows, blanks) for n in inputs), strict=True)
            found[is_delete] |= np.logical_and.reduce(lacks)
            doubtful[is_delete] |= np.logical_and.reduce(doubts)
        return found, doubtful

    def _lack_value(
        self, name: str, rows: Integers, blanks: Mapping[str, Mask]
    ) -> tuple[Mask, Mask]:
        values, kind = pick(self._images[name], rows), self._fields.get(name, UNTYPED)
        others = [blank for other, blank in blanks.items() if other != name]
        is_bare = np.logical_and.reduce([np.ones(len(rows), np.bool_), *others])
        if kind.arrow is not None:
            is_blank = blanks[name] & (is_bare | is_moment(kind.arrow))
            return is_blank | ~are_present(values), np.zeros(len(rows), np.bool_)
        # Only a schema shows the defaults, so any other value may be one. A version's is 1.
        is_first = is_one_of(as_text(values), "1")
        is_bare &= bool(others)
        is_epoch = to_mask(matches(as_text(values), _EPOCH))
        is_blank = is_epoch | (is_bare & (is_first | blanks[name]))
        return is_blank | ~are_present(values), is_first | blanks[name] | is_bare

    def _are_blank(self, name: str, rows: Integers) -> Mask:
        text = as_text(pick(self._images[name], rows))
        is_blank = to_mask(matches(text.fill_null(""), _BLANK))
        if isinstance(default := self._fields.get(name, UNTYPED).default, str | int | float):
            spelled = default if isinstance(default, str) else str(default).lower()
            return is_blank | is_one_of(text, [spelled, spelled.removesuffix(".0")])
        return is_blank

    def _change_their_key(self, has_both: Mask) -> Mask:
        found = np.zeros(len(has_both), np.bool_)
        if has_both.any():
            is_whole, differs = has_both[has_both], ~has_both[has_both]
            for inputs in filter(None, self._roles.key_among(self._keys)):
                pairs = [self._before_and_after(name, has_both) for name in inputs]
                known = (are_present(old) & ~_are_placeholders(old) for old, _ in pairs)
                is_whole &= np.logical_or.reduce(list(known))
                for old, new in pairs:
                    differs |= old.type != pa.null() and to_mask(pc.not_equal(old, new))
                    if inputs[1:]:  # A key may be derived from a null among other values.
                        differs |= are_present(old) != are_present(new)
            found[has_both] = is_whole & differs
        return found

    def _before_and_after(self, name: str, has_both: Mask) -> tuple[pa.Array, pa.Array]:
        """Return them as JSON has them, since a conversion may round two keys to one."""
        before, after = self._events.before[has_both], self._events.after[has_both]
        old, new = pick(self._images[name], before), pick(self._images[name], after)
        if old.type != new.type or pa.types.is_nested(old.type):
            return self._key_text(name, before), self._key_text(name, after)
        return old, new

    def _key_text(self, name: str, rows: Integers) -> pa.Array:
        kind = self._fields.get(name, UNTYPED)
        return as_text(kind.convert(pick(self._images[name], rows), pa.string()).values)

    def _convert(self, name: str, rows: Integers) -> Converted:
        kind, lower = self._fields.get(name, UNTYPED), name.lower()
        target = self._declared.get(lower, self._stored.get(lower))
        is_narrow = target is not None and pa.types.is_decimal(target) and target.precision < 38
        is_decimal = kind.arrow is not None and pa.types.is_decimal(kind.arrow)
        if is_narrow and is_decimal and lower not in self._declared:
            target = None  # The column widens for its digits.
        return kind.convert(pick(self._images[name], rows), target)

    def _misfits(self, event: Integers, losses: Mapping[str, Losses]) -> Mask:
        found = np.zeros(len(event), np.bool_)
        for rows, reason in self._faults(losses):
            self._reject(event[rows], reason)
            found |= rows
        return found

    def _faults(self, losses: Mapping[str, Losses]) -> Iterator[tuple[Mask, str]]:
        for name, found in losses.items():
            if found.any():
                yield found & Loss.MALFORMED > 0, f"It does not match its schema in {name!r}."
                # The nearest value to a key may be another row's key.
                if name in self._keys or name in self._sequence:
                    harms = ~Loss.MALFORMED if name in self._keys else Loss.LOST
                    yield (
                        found & np.uint8(harms & 0xFF) > 0,
                        f"Column {name!r} cannot hold its value exactly, which a key or a sequence "
                        "must; declare it with a type that can.",
                    )

    def _report_losses(
        self,
        event: Integers,
        is_good: Mask,
        losses: Mapping[str, Losses],
        unknown: Mapping[str, Mask],
    ) -> None:
        """Such an event is applied, and is a reject too."""
        lost = {name: found & Loss.LOST > 0 for name, found in losses.items() if found.any()}
        sentences = [
            (
                unknown,
                "It is applied, but without {}: its key is new, and Debezium left the value out. "
                "Send the row again.",
            ),
            (
                lost,
                "It is applied, but with null or the nearest value in {}, which cannot hold the "
                "source's. A column that is declared as string can.",
            ),
        ]
        for columns, sentence in sentences:
            for row in np.flatnonzero(
                np.logical_or.reduce([~is_good, *columns.values()]) & is_good
            ):
                names = ", ".join(sorted(name for name, rows in columns.items() if rows[row]))
                number = int(self._events.numbers[event[row]])
                said = [self._reasons[number]] if number in self._reasons else []
                self._reasons[number] = " ".join([*said, sentence.format(names)])


def _are_placeholders(values: pa.Array) -> Mask:
    def test(member: pa.Array) -> Mask:
        found = np.zeros(len(member), np.bool_)
        if member.type == pa.string():  # Few texts have such a length, which is quicker to see.
            lengths = pc.binary_length(member).fill_null(0).to_numpy()
            if len(rows := np.flatnonzero(np.isin(lengths, [*map(len, TEXT_PLACEHOLDERS)]))):
                found[rows] = is_one_of(member.take(rows), TEXT_PLACEHOLDERS)
        return found

    return where(values, test)
