"""JSON text as Python records, for the blocks that Arrow cannot read exactly."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.inputs.batch import Batch, Notation, Reject
from headrace.inputs.formats.input_file import InputFile
from headrace.inputs.roles import COLUMNS_MAX
from headrace.inputs.values.names import paths_in
from headrace.inputs.values.python_values import table_from_records
from headrace.inputs.values.sparseness import is_too_sparse

# Any decimal of 15 digits survives a double, and any double is told apart by 17.
DIGITS_KEPT, DIGITS_PRINTED = 15, 17
DEPTH_MAX = 64
NESTS_DEEPLY = rf'(?:[\[{{](?:\s*"[^"]*"\s*:)?\s*){{{DEPTH_MAX // 4}}}'
_BETWEEN_VALUES = re.compile(r"[\s,\[\]]*")


class ParsedJson(NamedTuple):
    """One JSON value of a file, with its line and its text, or why it could not be parsed."""

    line: int
    text: str
    value: Any
    fault: str | None = None

    def reject(self, file: InputFile, reason: str) -> Reject:
        return Reject(file.origin, self.line, reason, self.text)


def parse_lines(block: bytes, lines_before: int, digits_max: int) -> Iterator[ParsedJson]:
    decode = _decoder(digits_max).decode
    for line, raw in enumerate(block.split(b"\n"), lines_before + 1):
        if raw.strip():
            try:
                text = raw.decode().rstrip("\r")
                yield _checked(line, text, decode(text))
            except (ValueError, RecursionError, ArithmeticError) as error:
                text = raw.decode(errors="backslashreplace").rstrip("\r")
                yield ParsedJson(
                    line, text, None, f"It is not valid JSON ({getattr(error, 'msg', error)})."
                )


def parse_values(
    file: InputFile, block: bytes, lines_before: int, is_last: bool, digits_max: int
) -> tuple[list[ParsedJson], int]:
    """Parse an array's elements, or objects that span lines. Return the bytes they took too."""
    text = block.decode(errors="surrogateescape")
    decode = _decoder(digits_max).raw_decode
    values, done, line = [], 0, lines_before + 1
    while (between := _BETWEEN_VALUES.match(text, done)) and (start := between.end()) < len(text):
        line += between[0].count("\n")
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError, ArithmeticError) as error:
            if not is_last:
                break
            cause = getattr(error, "msg", error)
            raise file.unreadable(
                f"is not valid JSON from line {line} ({cause}); export it again."
            ) from None
        if end == len(text) and not is_last:
            break
        values.append(_checked(line, text[start:end], value))
        line, done = line + text.count("\n", start, end), end
    return values, len(text[:done].encode(errors="surrogateescape"))


def batch_of_records(
    file: InputFile,
    records: Iterable[tuple[ParsedJson, dict[str, Any]]],
    unparsed: list[Reject],
) -> Batch:
    lines, rows = [], []
    for parsed, record in records:
        lines.append((parsed.line, parsed.text))
        rows.append(record)
    return Batch(
        rows=table_from_records(rows, file.settings.schema),
        notation=Notation.JSON,
        origin=file.origin,
        text_bytes=sum(len(text) for _, text in lines),
        locate=lambda positions: [lines[position] for position in positions.tolist()],
        unparsed=unparsed,
    )


def spelled_alike(record: dict[str, Any], spellings: dict[str, str]) -> dict[str, Any]:
    """Delta ignores the case of names, so `v` on one line and `V` on another are one column."""
    known = len(spellings)
    respelled = {spellings.setdefault(n.strip().lower(), n.strip()): v for n, v in record.items()}
    if len(respelled) < len(record):
        while len(spellings) > known:  # A reject has no say in how a column is spelled.
            spellings.popitem()
        raise ValueError("Two of its names differ only in case.")
    return respelled


def long_number(digits_max: int) -> str:
    """Return a pattern for the numbers that Arrow may change by reading them as doubles."""
    return rf"\s*-?([0.]*[1-9](\.?\d){{{digits_max}}}|\d{{16}}|[\d.]+[eE][-+]?\d{{3}})"


def has_too_many_names(inferred: pa.Schema, objects: int, values: int) -> bool:
    """Say whether Arrow must not read on, as it makes a cell for every name in every object."""
    names = sum(1 for _ in paths_in(pa.struct(inferred)))
    return names > COLUMNS_MAX or is_too_sparse(objects * names, values)


def with_text_for_times(inferred: pa.Schema) -> pa.Schema:
    """Arrow takes some text for timestamps, and drops its zone."""
    return pa.schema(list(_with_text_for_times(pa.struct(inferred))))


def _with_text_for_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_text_for_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_with_text_for_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _decoder(digits_max: int) -> json.JSONDecoder:
    return json.JSONDecoder(parse_float=partial(_parse_fraction, digits_max))


def _parse_fraction(digits_max: int, text: str) -> float | Decimal:
    number = float(text)
    if not math.isfinite(number) or (number == 0 and Decimal(text) != 0):
        raise ValueError(f"{text[:40]} is out of range")
    if len(text) <= digits_max:
        return number
    exact = Decimal(text)
    is_double = len(exact.as_tuple().digits) <= digits_max or Decimal(repr(number)) == exact
    return number if is_double else exact


def _checked(line: int, text: str, value: object) -> ParsedJson:
    if text.count("{") + text.count("[") > DEPTH_MAX and _is_deeper(value, DEPTH_MAX):
        return ParsedJson(line, text, None, f"It nests deeper than {DEPTH_MAX} levels.")
    try:
        (json.dumps(value, ensure_ascii=False, default=str) if "\\u" in text else text).encode()
    except UnicodeEncodeError:
        return ParsedJson(line, text, None, "It is not valid Unicode.")
    return ParsedJson(line, text, value)


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(member, levels - 1) for member in members)
