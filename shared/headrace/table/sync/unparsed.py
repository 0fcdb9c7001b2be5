"""The keys that an export's unparsed lines may hold, and that must therefore not be deleted."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Reject
from headrace.inputs.roles import is_among
from headrace.inputs.shaping import Shaping
from headrace.inputs.values.arrays import Mask, one_chunk, to_mask

# With more, nearly any key would be among them.
_WORDS_MAX = 100_000
_WORD = re.compile(r"[A-Za-z0-9]+")
_DIGITS = re.compile(r"[0-9]+")
_THOUSANDS = re.compile(r"[0-9]{1,3}(?:[,.' \xa0\u202f\u2019][0-9]{3})+")
_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\[bfnrt]|%[0-9a-fA-F]{2}")


class UnparsedLines:
    """The words of the lines that could not be parsed, without their leading zeros."""

    def __init__(self, shaping: Shaping) -> None:
        self._made = [*shaping.derive, *shaping.hash]
        self._words: set[str] = set()
        self._has_lines = False

    def add(self, rejects: Sequence[Reject]) -> None:
        for reject in rejects:
            self._has_lines = True
            if len(self._words) > _WORDS_MAX:
                return
            # A folder's name may give a key column.
            folders = [name for name in reject.origin.split("/")[:-1] if "=" in name]
            text = "\n".join([reject.record, *folders])
            words = _WORD.findall(f"{text} {_ESCAPE.sub(' ', text)}") + _DIGITS.findall(text)
            words += ["".join(_DIGITS.findall(number)) for number in _THOUSANDS.findall(text)]
            self._words.update(word.lstrip("0") for word in words)

    def may_hold(self, keys: pa.Table) -> Mask:
        """Only text and integers are spelled as they are stored. Any line may hold other keys."""
        may_hold = np.full(len(keys), self._has_lines)
        if not self._has_lines or len(self._words) > _WORDS_MAX:
            return may_hold
        known = pa.array([*self._words], pa.string())
        for name, column in zip(keys.column_names, keys.columns, strict=True):
            is_spelled = pa.types.is_integer(column.type) or column.type == pa.string()
            if is_spelled and not is_among(name, self._made):
                parts = pc.split_pattern_regex(one_chunk(column).cast(pa.string()), "[^A-Za-z0-9]+")
                words = parts.flatten()
                is_known = pc.or_(pc.is_in(pc.ascii_ltrim(words, "0"), known), pc.equal(words, ""))
                may_hold[pc.list_parent_indices(parts).to_numpy()[~to_mask(is_known)]] = False
        return may_hold
