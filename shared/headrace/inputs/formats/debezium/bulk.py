"""Events from Arrow's JSON reader. Whatever is unusual is left for the careful parser."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

from headrace.delta.schema import nested_types
from headrace.inputs.formats.debezium import events
from headrace.inputs.formats.debezium.envelopes import images_in, sources_of, values_at
from headrace.inputs.formats.debezium.event_roles import EventRoles
from headrace.inputs.formats.debezium.events import Events, NotApplied, Stream
from headrace.inputs.formats.debezium.lines import Lines
from headrace.inputs.formats.debezium.source_tables import Selection
from headrace.inputs.formats.debezium.values.connect_types import ConnectType
from headrace.inputs.formats.debezium.values.mixed import are_present, is_one_of, where
from headrace.inputs.formats.json_records import (
    DIGITS_KEPT,
    DIGITS_PRINTED,
    NESTS_DEEPLY,
    has_too_many_names,
    long_number,
    parse_lines,
    with_text_for_times,
)
from headrace.inputs.roles import is_among
from headrace.inputs.values.arrays import (
    Integers,
    Mask,
    groups_of,
    list_lengths,
    one_chunk,
    to_mask,
)

_PIECE_BYTES = 4 << 20
# Types are inferred from this much at a time, and a bad line sends this much to the careful parser.
_SLICE_BYTES = 1 << 15
_SAMPLE_LINES = 8
_RUNS_MAX = 8
_ARROW_ERRORS = (pa.ArrowException, UnicodeDecodeError)
_SOURCE = pa.struct(dict.fromkeys(events.SOURCE_PARTS, pa.string()))
_FLAT_SOURCE = {name: pa.string() for names in events.FLAT_SOURCE_PARTS for name in names}


class _Run(NamedTuple):
    """Some lines whose types agree, and what Arrow read of them."""

    rows: Integers
    table: pa.Table


def read_events(
    lines: Lines, roles: EventRoles, selection: Selection
) -> tuple[list[Events], Integers]:
    """Return the lines' events, and the rows of those lines that need a closer look."""
    found: list[Events] = []
    is_done = np.zeros(len(lines), np.bool_)
    for source, rows, runs in _by_source(lines, selection) if lines.are_objects else ():
        if selection.leaves_out(source, len(rows)):
            is_done[rows] = True
            continue
        own = lines if len(rows) == len(lines) else lines.take(rows)
        usual = _usual_events(own, _read(own) if runs is None else runs, roles)
        # A flat event among whole ones names its table elsewhere, so it has not been selected.
        found += [each for each in usual if each.stream.source == source]
    for each in found:
        is_done[np.searchsorted(lines.numbers, each.numbers)] = True
    return found, np.flatnonzero(~is_done)


def _usual_events(lines: Lines, runs: list[_Run], roles: EventRoles) -> Iterator[Events]:
    for run in runs:
        with suppress(NotApplied):
            found, has_other_rows = _events_of(lines, run, roles)
            if has_other_rows:  # They have had a say in the types, as by making integers doubles.
                usual = lines.take(np.searchsorted(lines.numbers, found.numbers))
                yield from _usual_events(usual, _read(usual), roles)
            else:
                yield found


def _by_source(
    lines: Lines, selection: Selection
) -> Iterator[tuple[str, Integers, list[_Run] | None]]:
    """Each source table is read by itself, so that none has a say in another's types."""
    sample = np.unique(np.linspace(0, len(lines) - 1, _SAMPLE_LINES).astype(np.int64))
    streams = [events.stream_of(event) for event in _parsed(lines, sample) if event]
    if not streams:
        return
    is_flat, source = streams[0].is_flat, streams[0].source
    if all(each.source == source for each in streams) and not selection.leaves_out(source, 0):
        runs = _read(lines)
        if all(sources_of(run.table, is_flat)[0] == [source] for run in runs):
            yield source, np.arange(len(lines)), runs
            return
    for run in _read(lines, pa.schema(_FLAT_SOURCE if is_flat else {"source": _SOURCE})):
        names, labels = sources_of(run.table, is_flat)
        for label, rows in groups_of(labels):
            yield names[label], run.rows[rows], None


def _parsed(lines: Lines, rows: Integers) -> list[Any]:
    bodies = b"".join(lines.bodies.take(rows).to_pylist())
    return [parsed.value for parsed in parse_lines(bodies, 0, DIGITS_KEPT)]


def _read(lines: Lines, only: pa.Schema | None = None) -> list[_Run]:
    """Read the lines that Arrow can read: all their fields, or only some.

    Arrow makes a column of each name, and recurses without limit, when it infers types. So it
    infers them from small slices, and reads much at once only when they are known. Unlike
    the reader of plain JSON, this passes over bad lines, and keeps a run for each set of types.
    """
    schemas = [pa.schema([]) if only is None else only]
    tables: list[list[tuple[Integers, pa.Table]]] = [[]]
    waiting = _spans(lines, 0, len(lines), _PIECE_BYTES)[::-1]
    current = 0
    while waiting:
        start, stop = waiting.pop()
        content, table = lines.content(start, stop), None
        if schemas[current]:
            table = _read_as(content, stop - start, schemas[current], only is None)
        # Each read has a fixed cost, so a bad line is closed in on by eighths.
        size = max(_SLICE_BYTES, len(content) // 8 + 1) if schemas[current] else _SLICE_BYTES
        if table is None and len(slices := _spans(lines, start, stop, size)) > 1:
            waiting += slices[::-1] if schemas[current] else [(slices[1][0], stop), slices[0]]
            continue
        if table is None and only is None and (inferred := _infer(content)) is not None:
            agreeing = ((n, _unified(schema, inferred)) for n, schema in enumerate(schemas))
            number, schema = next(
                (a for a in agreeing if a[1] is not None), (len(schemas), inferred)
            )
            if has_too_many_names(schema, len(lines), int(lines.offsets[-1]) // 16):
                break
            if number < _RUNS_MAX:
                current, schemas[number : number + 1] = number, [schema]
                tables += [[]] * (len(schemas) - len(tables))
                table = _read_as(content, stop - start, schema, True)
        if table is not None:
            tables[current].append((np.arange(start, stop), table))
    runs = []
    for pieces in filter(None, tables):
        with suppress(*_ARROW_ERRORS):  # A large integer does not become a double for a fraction.
            table = pa.concat_tables([table for _, table in pieces], promote_options="permissive")
            runs.append(_Run(np.concatenate([rows for rows, _ in pieces]), table))
    return runs


def _spans(lines: Lines, start: int, stop: int, size: int) -> list[tuple[int, int]]:
    marks = np.arange(lines.offsets[start], lines.offsets[stop], size)
    edges = np.unique([*np.searchsorted(lines.offsets, marks), stop]).tolist()
    return list(pairwise(edges))


def _read_as(content: pa.Buffer, count: int, schema: pa.Schema, is_all: bool) -> pa.Table | None:
    others = "error" if is_all else "ignore"
    options = arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others)
    try:
        table = _read_json(content, options)
        table.validate(full=True)
    except _ARROW_ERRORS:
        return None
    return table if len(table) == count else None


def _infer(content: pa.Buffer) -> pa.Schema | None:
    text = content.to_pybytes()
    is_deep = pc.match_substring_regex(pa.array([text]), NESTS_DEEPLY)[0].as_py()
    if is_deep or text.count(b"{") > _SLICE_BYTES:
        return None
    try:
        return with_text_for_times(_read_json(content, None).schema)
    except _ARROW_ERRORS:
        return None


def _read_json(content: pa.Buffer, options: Any) -> pa.Table:
    whole = arrow_json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    return arrow_json.read_json(pa.BufferReader(content), whole, options)


def _unified(schema: pa.Schema, other: pa.Schema) -> pa.Schema | None:
    try:
        return pa.unify_schemas([schema, other], promote_options="permissive")
    except _ARROW_ERRORS:
        return None


def _events_of(lines: Lines, run: _Run, roles: EventRoles) -> tuple[Events, bool]:
    """Take the usual events, and say if others had rows. Raise `NotApplied` to leave them all."""
    table, count = run.table, len(run.rows)
    is_flat = "op" not in table.column_names or any(
        name in table.column_names for name in (events.FLAT_OPERATION, events.FLAT_DELETED)
    )
    after: Integers
    if is_flat:
        images = dict(zip(table.column_names, map(one_chunk, table.columns), strict=True))
        is_usual = _are_rows(images, lines.schema, roles)
        after, before = np.arange(count), np.full(count, -1)
    else:
        images, after, before, is_usual = images_in(table)
        if not images:
            raise NotApplied
    if not is_usual.any() or len({name.strip().lower() for name in images}) < len(images):
        raise NotApplied
    first = np.flatnonzero(is_usual)[[(after[is_usual] >= 0).argmax()]]
    stream, names = _stream_and_names(lines, run.rows[first], roles)
    fields = events.fields_of(lines.schema, stream)
    sources, labels = sources_of(table, is_flat)
    is_usual &= np.array([name == stream.source for name in sources])[labels]
    given = [kind.arrow for kind in fields.values() if kind.arrow is not None]
    stored = [column.type for column in roles.schema if column.name in images]
    # Arrow reads an object as a struct.
    if stream.is_flat != is_flat or _holds(pa.types.is_map, [*given, *stored]):
        raise NotApplied
    is_odd = np.append(np.logical_or.reduce([*map(_may_be_placeholder, images.values())]), False)
    is_usual &= ~is_odd[after] & ~is_odd[before]
    envelope = {} if is_flat else {path: values_at(table, path) for path in ("op", *roles.paths)}
    if pattern := _long_numbers({**envelope, **images}, fields, roles):
        is_usual &= ~to_mask(pc.match_substring_regex(lines.bodies, pattern))[run.rows]
    if len(usual := np.flatnonzero(is_usual)) == 0:
        raise NotApplied
    return Events(
        stream=stream,
        fields=fields,
        numbers=lines.numbers[run.rows[usual]],
        images={name.strip(): values for name, values in images.items()},
        after=after[usual],
        before=before[usual],
        envelope={path: values.take(usual) for path, values in envelope.items()},
        names=names,
    ), bool((~is_usual & ((after >= 0) | (before >= 0))).any())


def _stream_and_names(lines: Lines, row: Integers, roles: EventRoles) -> tuple[Stream, list[str]]:
    (event,) = _parsed(lines, row)
    if events.schema_and_event(event, roles)[1] is not event:
        raise NotApplied
    stream = events.stream_of(event)
    after, before = events.images_of(event, lines.schema, stream, roles)
    return stream, [name.strip() for name in (before if after is None else after)]


def _are_rows(columns: Mapping[str, pa.Array], schema: object, roles: EventRoles) -> Mask:
    """Say which flat records are surely rows: by an added field, or else by a key and more."""
    valued = {name.strip().lower(): are_present(values) for name, values in columns.items()}
    if added := [has for name, has in valued.items() if events.is_added(name)]:
        return np.asarray(np.logical_or.reduce(added))
    if valued and roles.has_plain_rows and events.is_schema_of_rows(schema):
        return np.asarray(np.logical_or.reduce([*valued.values()]))
    valued = {name: has for name, has in valued.items() if not name.startswith(events.ADDED)}
    has_key = roles.has_key(valued)
    keys = [valued.pop(name) for name in list(valued) if roles.is_key(name)]
    if not valued or "event_count" in valued or not has_key:
        raise NotApplied
    return np.asarray(np.logical_and.reduce([*keys, np.logical_or.reduce([*valued.values()])]))


def _holds(test: Callable[[pa.DataType], bool], kinds: Sequence[pa.DataType]) -> bool:
    return any(map(test, (part for kind in kinds for part in nested_types(kind))))


def _may_be_placeholder(values: pa.Array) -> Mask:
    """Find the nested placeholders. Those that are text are left for the events' meaning."""

    def test(member: pa.Array) -> Mask:
        if pa.types.is_struct(member.type) and events.UNAVAILABLE in member.type.names:
            raise NotApplied
        found = np.zeros(len(member), np.bool_)
        if pa.types.is_list(member.type):
            lengths = list_lengths(member)
            rows = np.flatnonzero((lengths == 1) | (lengths == len(events.UNAVAILABLE)))
            firsts = pc.list_element(member.take(rows), 0)
            found[rows] = is_one_of(firsts, events.FIRST_ELEMENTS)
            if firsts.type in (pa.int64(), pa.float64()):
                found[rows] = (lengths[rows] > 1) & to_mask(pc.equal(firsts, ord("_")))
        return found

    return where(values, test)


def _long_numbers(
    columns: Mapping[str, pa.Array], fields: Mapping[str, ConnectType], roles: EventRoles
) -> str:
    """Return a pattern for the lines in which Arrow may have rounded a number to a double."""
    patterns = []
    exact = [*roles.schema, *(pa.field(*each) for each in roles.types.items())]
    decimals = [column.name for column in exact if _holds(pa.types.is_decimal, [column.type])]
    for name, values in columns.items():
        given = fields[name].arrow if name in fields else None
        is_float = given is not None and _holds(pa.types.is_floating, [given])
        if _holds(pa.types.is_floating, [values.type]) and not is_float:
            is_plain = re.fullmatch(r"\w+", name, re.ASCII) and not _holds(
                _is_container, [values.type]
            )
            # RE2 skips ahead to a pattern's first letters, and a quote is everywhere.
            lead = rf'{name}"\s*:' if is_plain else r"[:,\[]"
            is_exact = given is not None or is_among(name, decimals)
            patterns.append(lead + long_number(DIGITS_KEPT if is_exact else DIGITS_PRINTED))
    return "|".join(dict.fromkeys(patterns))


def _is_container(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_struct(kind))
