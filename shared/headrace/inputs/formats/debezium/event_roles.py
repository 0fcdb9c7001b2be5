"""A table's roles and types, for events that have yet to be shaped.

The key, the sequence and the types name the result of shaping, while an event has the input's
names. A batch of events keeps those, and is shaped later like any other.
"""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from headrace.inputs.fit.shaping.dependencies import inputs_of
from headrace.inputs.formats.input_file import ReadSettings
from headrace.inputs.roles import is_among

_ENVELOPE = ("source", "transaction", "ts_ms", "ts_us", "ts_ns")


class EventRoles:
    """Says what each of an event's columns is to the table. Its methods take the input's names."""

    def __init__(self, settings: ReadSettings) -> None:
        self.table = roles = settings.roles
        self.has_plain_rows = settings.has_plain_rows
        self._shaping = shaping = roles.shaping
        # For each column of the key and of the sequence: itself, or those that it is derived from.
        self._key = [inputs for name in roles.key if (inputs := inputs_of(shaping, name))]
        self._sequence = [inputs for name in roles.sequence if (inputs := inputs_of(shaping, name))]
        self.key_size = len({name.lower() for inputs in self._key for name in inputs})
        self.is_sequence_derived = any(is_among(name, shaping.derive) for name in roles.sequence)
        # Where to look for the sequence in an envelope, if the row does not have it.
        self.paths = list(dict.fromkeys(self._path(n) for each in self._sequence for n in each))
        self.schema = pa.schema(self._as_input((c.name, c.type) for c in settings.schema))
        self.types = dict(self._as_input(roles.types.items()))

    def result(self, name: str) -> str:
        """Return a column's name after renaming, in lower case."""
        return self._shaping.renamed(name.strip()).lower()

    def is_key(self, name: str) -> bool:
        return any(is_among(self.result(name), inputs) for inputs in self._key)

    def is_sequence(self, name: str) -> bool:
        return any(is_among(self.result(name), inputs) for inputs in self._sequence)

    def is_fixed(self, name: str) -> bool:
        return self.table.is_fixed(self.result(name))

    def is_computed(self, result: str) -> bool:
        """Say whether a column is in the table alone, or in the events alone."""
        return is_among(result, [*self._shaping.derive, *self._shaping.unstored])

    def has_key(self, names: Iterable[object]) -> bool:
        found = {self.result(str(name)) for name in names}
        return bool(self._key) and all(n.lower() in found for each in self._key for n in each)

    def key_among(self, names: Iterable[str]) -> list[list[str]]:
        """Return, for each column of the key, those of these names that make it."""
        return self._among(self._key, list(names))

    def sequence_among(self, names: Iterable[str]) -> list[list[str]]:
        return self._among(self._sequence, list(names))

    @property
    def is_sequence_in_envelope(self) -> bool:
        return bool(self.paths) and all(map(_is_in_envelope, self.paths))

    def _among(self, columns: Sequence[Sequence[str]], names: Sequence[str]) -> list[list[str]]:
        return [[n for n in names if is_among(self.result(n), inputs)] for inputs in columns]

    def _path(self, name: str) -> str:
        _, *olds = self._shaping.spellings(name)
        return next(filter(_is_in_envelope, olds), olds[0] if olds else name)

    def _as_input(self, typed: Iterable[tuple[str, pa.DataType]]) -> list[tuple[str, pa.DataType]]:
        """The type of a column that is derived or hashed says nothing of its input's."""
        shaping = self._shaping
        return [
            (own, kind)
            for name, kind in typed
            if not is_among(name, [*shaping.derive, *shaping.hash])
            for own in dict.fromkeys([name, *shaping.renames])
            if self.result(own) == name.lower()
        ]


def _is_in_envelope(path: str) -> bool:
    return path.partition(".")[0] in _ENVELOPE
