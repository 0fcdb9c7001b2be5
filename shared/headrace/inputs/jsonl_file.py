"""JSON Lines files. Arrow parses the blocks that it reads exactly, and Python the others."""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

from headrace.delta.arrow_reading import reader_of_copy
from headrace.delta.schema import nested_types
from headrace.inputs.batch import Batch, Notation, Reject
from headrace.inputs.python_values import table_from_records
from headrace.inputs.source import BYTE_ORDER_MARK, Chunk, InputFile, Offset, read_blocks

# Any decimal of 15 digits survives a double, and any double is told apart by 17.
_DIGITS_KEPT, _DIGITS_PRINTED = 15, 17
_DEPTH_MAX = 64


def read_jsonl(file: InputFile, start: Offset) -> Iterator[Chunk]:
    head = file.read(0, 4096)
    if head.removeprefix(BYTE_ORDER_MARK).lstrip().startswith(b"["):
        raise file.unreadable("is a JSON array; write one object per line instead.")
    if head.startswith(BYTE_ORDER_MARK):
        start = max(start, Offset(len(BYTE_ORDER_MARK)))
    return read_blocks(file, start, b"\n", partial(_parse, file))


def _parse(file: InputFile, block: bytes, lines_before: int, is_last: bool) -> tuple[Batch, int]:
    if not is_last:
        block = block[: block.rfind(b"\n") + 1]
    digits_max = _DIGITS_KEPT if file.settings.exact_numbers else _DIGITS_PRINTED
    rows = _parse_with_arrow(block, digits_max)
    unparsed: list[Reject] = []
    lines: list[int] | range = range(lines_before + 1, lines_before + len(block) + 1)
    if rows is None:
        records, lines = [], []
        spellings: dict[str, str] = {}
        decode = json.JSONDecoder(parse_float=partial(_parse_fraction, digits_max)).decode
        for line, raw in enumerate(block.split(b"\n"), lines_before + 1):
            if not raw.strip():
                continue
            try:
                record = decode(raw.decode())
                _check_record(record, raw)
                record = _spelled_alike(record, spellings)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                text = raw.decode(errors="backslashreplace").rstrip("\r")
                reason = f"It is not a valid JSON object ({cause})."
                unparsed.append(Reject(file.origin, line, reason, text, notation=Notation.JSON))
            else:
                records.append(record)
                lines.append(line)
        if unparsed and not records and lines_before == 0:
            raise file.unreadable("holds no JSON object on any line; is it JSON Lines?")
        rows = table_from_records(records, pa.schema([]))
    batch = Batch(
        rows=rows,
        notation=Notation.JSON,
        origin=file.origin,
        lines_of=lambda positions: [lines[position] for position in positions.tolist()],
        unparsed=unparsed,
    )
    return batch, len(block)


def _parse_with_arrow(block: bytes, digits_max: int) -> pa.Table | None:
    """Return one row for each line, or None if the block needs a closer look."""
    content = pa.array([block], pa.large_binary())
    # Arrow recurses without limit, and misreads a line that is not an object.
    unusual = rf'(^|\n)[^{{]|(?:[\[{{](?:\s*"[^"]*"\s*:)?\s*){{{_DEPTH_MAX // 4}}}'
    if pc.match_substring_regex(content, unusual)[0].as_py():
        return None
    try:
        rows = arrow_json.read_json(reader_of_copy(block))
        # Arrow takes some text for timestamps, and drops its zone.
        schema = pa.schema(list(_with_text_for_times(pa.struct(list(rows.schema)))))
        if schema != rows.schema:
            options = arrow_json.ParseOptions(explicit_schema=schema)
            rows = arrow_json.read_json(reader_of_copy(block), parse_options=options)
        rows.validate(full=True)
    except (pa.ArrowException, UnicodeDecodeError):
        return None
    if len(rows) != block.count(b"\n") + (not block.endswith(b"\n")) or not rows.num_columns:
        return None
    if len({name.lower() for name in rows.column_names}) < rows.num_columns:
        return None
    if pa.float64() in nested_types(pa.struct(list(rows.schema))):
        long_number = (
            rf"[:,\[]\s*-?([0.]*[1-9](\.?\d){{{digits_max}}}|\d{{16}}|[\d.]+[eE]-?\d{{3}})"
        )
        if pc.match_substring_regex(content, long_number)[0].as_py():
            return None
    return rows


def _with_text_for_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_text_for_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_with_text_for_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _parse_fraction(digits_max: int, text: str) -> float | Decimal:
    number = float(text)
    if not math.isfinite(number) or (number == 0 and Decimal(text) != 0):
        raise ValueError(f"{text[:40]} is out of range")
    if len(text) <= digits_max:
        return number
    exact = Decimal(text)
    is_double = len(exact.as_tuple().digits) <= digits_max or Decimal(repr(number)) == exact
    return number if is_double else exact


def _check_record(record: object, raw: bytes) -> None:
    if not isinstance(record, dict):
        raise ValueError(f"it is a {type(record).__name__}")
    if raw.count(b"{") + raw.count(b"[") > _DEPTH_MAX and _depth(record) > _DEPTH_MAX:
        raise ValueError(f"it nests deeper than {_DEPTH_MAX} levels")
    if b"\\u" in raw:
        json.dumps(record, ensure_ascii=False, default=str).encode()  # Fails on half a surrogate.


def _spelled_alike(record: dict[str, object], spellings: dict[str, str]) -> dict[str, object]:
    """Delta ignores the case of names, so `v` on one line and `V` on another are one column."""
    respelled = {spellings.setdefault(name.lower(), name): value for name, value in record.items()}
    if len(respelled) < len(record):
        raise ValueError("two of its names differ only in case")
    return respelled


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
