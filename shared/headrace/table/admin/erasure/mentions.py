"""Finding keys in text that could not be parsed, and so has no key column to compare."""

import datetime as dt
import json
import re
from collections import defaultdict
from decimal import Decimal
from itertools import product

import pyarrow as pa

from headrace.inputs.values.json_values import to_python, to_text

_WORD = re.compile(r"\w+")


class Mentions:
    """A search for text that has every value of some key, as whole words.

    Case, punctuation and leading zeros do not count, so that it holds however a file quotes them.
    """

    def __init__(self, keys: pa.Table) -> None:
        self._by_word: dict[str, list[list[str]]] = defaultdict(list)
        for values in zip(*map(to_python, keys.columns), strict=True):
            for spelled in product(*map(_spellings, values)):
                phrases = list(filter(None, map(_words, spelled)))
                if words := [word for phrase in phrases for word in phrase]:
                    self._by_word[max(words, key=len)].append(list(map(_joined, phrases)))

    def are_in(self, text: str) -> bool:
        joined = _joined(words := _words(text))
        keys = (key for word in self._by_word.keys() & words for key in self._by_word[word])
        return any(all(value in joined for value in key) for key in keys)


def _spellings(value: object) -> set[str]:
    """Return a value as text, JSON and Debezium's events may have it."""
    texts = {text := to_text(value), json.dumps(text)}
    if isinstance(value, dt.datetime):
        plain = value.replace(tzinfo=None)
        micros = (plain - dt.datetime(1970, 1, 1)) // dt.timedelta(microseconds=1)
        texts |= {plain.isoformat(), f"{plain.isoformat()}Z", plain.isoformat(" ")}
        texts |= set(map(str, (micros // 1000, micros, micros * 1000)))
    elif isinstance(value, dt.date):
        texts.add(str((value - dt.date(1970, 1, 1)).days))
    elif isinstance(value, Decimal):
        unscaled = int(text.replace(".", ""))
        size = (unscaled + (unscaled < 0)).bit_length() // 8 + 1
        texts.add(to_text(unscaled.to_bytes(size, signed=True)))
        texts.add(text.rstrip("0") if "." in text else text)
    return texts


def _words(text: str) -> list[str]:
    return [word.lstrip("0") or "0" for word in _WORD.findall(text.casefold())]


def _joined(words: list[str]) -> str:
    return f" {' '.join(words)} "
