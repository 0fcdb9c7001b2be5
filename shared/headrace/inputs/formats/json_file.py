"""JSON files: one object a line, an array of objects, or objects that span lines."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

from headrace.delta.arrow_reading import reader_of_copy
from headrace.delta.schema import nested_types
from headrace.inputs.batch import Batch, Located, Notation, Reject
from headrace.inputs.formats import json_records
from headrace.inputs.formats.debezium.truncates import parse_events
from headrace.inputs.formats.input_file import Chunk, InputFile, Offset
from headrace.inputs.formats.json_records import ParsedJson, batch_of_records, spelled_alike
from headrace.inputs.formats.text_stream import TextStream
from headrace.inputs.values.arrays import Integers, Mask, count_of, positions_of, to_mask

_SPANS_LINES = re.compile(rb"\s*(\[|\{\s*\n)")
_PIECE_BYTES = 2 << 20
# Whatever its names, a slice of this size takes little memory as columns.
_SLICE_BYTES = 1 << 16
_SLICE_OBJECTS_MAX = _SLICE_BYTES // 3


def read_json(text: TextStream, start: Offset) -> Iterator[Chunk]:
    spans_lines = _SPANS_LINES.match(text.head, text.start.at) is not None
    # Lines that end in a carriage return alone are, to the parser, values with space between.
    spans_lines |= b"\n" not in text.head and b"}\r{" in text.head
    return text.chunks(start, b"\n", partial(_parse, text, spans_lines))


def _parse(
    text: TextStream, spans_lines: bool, block: bytes, lines_before: int, is_last: bool
) -> tuple[Batch, int]:
    if text.file.settings.format == "debezium":
        return parse_events(text.file, spans_lines, block, lines_before, is_last)
    # An array's elements are taken as they come, but a sync would delete those after a cut.
    is_open = is_last and text.file.settings.mode == "sync" and not block.rstrip().endswith(b"]")
    if is_open and text.head[text.start.at :].lstrip().startswith(b"["):
        raise text.file.unreadable(
            "is cut off, because its JSON array has no end; export it again."
        )
    batch, used = _parse_block(text.file, spans_lines, block, lines_before, is_last)
    return replace(batch, remake=partial(_parse_again, text.file, batch.locate)), used


def batch_of_objects(file: InputFile, block: bytes, lines_before: int) -> Batch:
    """Read whole lines, none of them empty, and number each row by its line among them."""
    batch, _ = _parse_block(file, False, block, lines_before, True)
    lines = np.arange(len(batch.rows) + len(batch.unparsed))
    bad = [(reject.line or 0) - lines_before - 1 for reject in batch.unparsed]
    remake = partial(_parse_again, file, batch.locate)
    return replace(batch, numbers=np.delete(lines, np.array(bad, np.int64)), remake=remake)


def _parse_again(
    file: InputFile, locate: Callable[[Integers], Located], rows: Integers
) -> pa.Table:
    lines = "\n".join((text or "").replace("\n", " ") for _, text in locate(rows))
    table = _parse_block(file, False, lines.encode(), 0, True)[0].rows
    return table.rename_columns([name.strip() for name in table.column_names])


def _parse_block(
    file: InputFile, spans_lines: bool, block: bytes, lines_before: int, is_last: bool
) -> tuple[Batch, int]:
    is_exact = file.settings.has_decimals
    digits_max = json_records.DIGITS_KEPT if is_exact else json_records.DIGITS_PRINTED
    if spans_lines:
        values, used = json_records.parse_values(file, block, lines_before, is_last, digits_max)
    else:
        used = len(block) if is_last else block.rfind(b"\n") + 1
        block = block[:used]
        rows = _parse_with_arrow(block, digits_max)
        given = _given_by_lines(block, rows) if rows and file.settings.mode == "patch" else {}
        if rows is not None and given is not None:
            return Batch(
                rows=rows,
                given=given,
                notation=Notation.JSON,
                origin=file.origin,
                locate=partial(_locate_lines, block, lines_before),
                text_bytes=len(block),
            ), used
        values = list(json_records.parse_lines(block, lines_before, digits_max))
        if values and lines_before == 0 and all(value.fault for value in values):
            raise file.unreadable(f"holds no JSON object on any line. {values[0].fault}")
    return _batch_of_values(file, values), used


def _locate_lines(block: bytes, lines_before: int, rows: Integers) -> Located:
    starts = np.concatenate([[0], positions_of(block, ord("\n")) + 1, [len(block)]])
    return [
        (lines_before + row + 1, block[starts[row] : starts[row + 1]].decode().rstrip("\r\n"))
        for row in rows.tolist()
    ]


def _batch_of_values(file: InputFile, values: Sequence[ParsedJson]) -> Batch:
    records: list[tuple[ParsedJson, dict[str, Any]]] = []
    unparsed: list[Reject] = []
    spellings: dict[str, str] = {}
    for parsed in values:
        try:
            if parsed.fault or not isinstance(parsed.value, dict):
                raise ValueError(parsed.fault or "It is not a JSON object.")
            records.append((parsed, spelled_alike(parsed.value, spellings)))
        except ValueError as error:
            unparsed.append(parsed.reject(file, str(error)))
    batch = batch_of_records(file, records, unparsed)
    if file.settings.mode != "patch":
        return batch
    return replace(batch, given=_given_by_records([parsed.value for parsed, _ in records]))


def _given_by_records(records: Sequence[dict[str, Any]]) -> dict[str, Mask]:
    """Each mask is there under every spelling, as the rows that are not rejected choose one."""
    masks: dict[str, Mask] = defaultdict(lambda: np.zeros(len(records), np.bool_))
    spellings = {name for record in records for name in record}
    given = {name: masks[name.strip().lower()] for name in spellings}
    for row, record in enumerate(records):
        for name in record:
            given[name][row] = True
    return {name.strip(): sets for name, sets in given.items() if not sets.all()}


def _given_by_lines(block: bytes, rows: pa.Table) -> dict[str, Mask] | None:
    """Arrow reads a missing member as a null. Return None if the block needs a closer look."""
    given = {
        name: to_mask(column.is_valid()).copy()
        for name, column in zip(rows.column_names, rows.columns, strict=True)
        if column.null_count
    }
    for row, line in enumerate(block.split(b"\n") if given and b"null" in block else ()):
        if b"null" in line:
            try:
                record = json.loads(line)
            except ValueError:
                return None
            for name in given.keys() & record.keys():
                given[name][row] = True
    return {name.strip(): sets for name, sets in given.items() if not sets.all()}


def _parse_with_arrow(block: bytes, digits_max: int) -> pa.Table | None:
    """Return one row for each line, or None if the block needs a closer look."""
    content = pa.array([block], pa.large_binary())
    # Arrow recurses without limit, and misreads a line that is not an object.
    unusual = rf"(^|\n)[^{{]|{json_records.NESTS_DEEPLY}"
    if pc.match_substring_regex(content, unusual)[0].as_py():
        return None
    try:
        if (rows := _read_unless_sparse(block)) is None:
            return None
        rows.validate(full=True)
    except (pa.ArrowException, UnicodeDecodeError):
        return None
    if len(rows) != block.count(b"\n") + (not block.endswith(b"\n")) or not rows.num_columns:
        return None
    if len({name.strip().lower() for name in rows.column_names}) < rows.num_columns:
        return None
    if pa.float64() in nested_types(pa.struct(list(rows.schema))):
        long_number = rf"[:,\[]{json_records.long_number(digits_max)}"
        if pc.match_substring_regex(content, long_number)[0].as_py():
            return None
    return rows


def _read_unless_sparse(block: bytes) -> pa.Table | None:
    """Arrow makes a column of each name, as long as what it reads, however few lines have it.

    So it reads much at once only with a known schema, and finds new names in small slices.
    """
    objects, values = count_of(block, ord("{")), count_of(block, ord(":"))  # At most.
    schema, tables = pa.schema([]), []
    waiting = deque(_slices(block, _PIECE_BYTES))
    while waiting:
        piece = waiting.popleft()
        with suppress(pa.ArrowInvalid):  # A line has another name, or another type.
            if schema:
                tables.append(_read_as(piece, schema))
                continue
        if len(slices := list(_slices(piece, _SLICE_BYTES))) > 1:
            if not schema:
                slices = [slices[0], piece[len(slices[0]) :]]
            waiting.extendleft(reversed(slices))
            continue
        if count_of(piece, ord("{")) > _SLICE_OBJECTS_MAX:
            return None
        rows = arrow_json.read_json(reader_of_copy(piece))
        found = json_records.with_text_for_times(rows.schema)
        tables.append(rows if found == rows.schema else _read_as(piece, found))
        schema = pa.unify_schemas([schema, found], promote_options="permissive")
        if json_records.has_too_many_names(schema, objects, values):
            return None
    return pa.concat_tables(tables, promote_options="permissive") if tables else None


def _slices(lines: bytes, size: int) -> Iterator[bytes]:
    start = 0
    while start < len(lines):
        end = lines.find(b"\n", start + size) + 1 or len(lines)
        yield lines[start:end]
        start = end


def _read_as(block: bytes, schema: pa.Schema) -> pa.Table:
    options = arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
    return arrow_json.read_json(reader_of_copy(block), parse_options=options)
