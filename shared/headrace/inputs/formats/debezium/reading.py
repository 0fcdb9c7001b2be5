"""A chunk of events as one batch. Its usual lines are read in bulk, and the others singly."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import InvalidInput
from headrace.inputs.batch import Batch, Located, Notation, Operation, Reject
from headrace.inputs.formats.debezium.bulk import read_events
from headrace.inputs.formats.debezium.careful import gather_events
from headrace.inputs.formats.debezium.changes import MAY_LACK_SEQUENCE, RowChanges, changes_of
from headrace.inputs.formats.debezium.event_roles import EventRoles
from headrace.inputs.formats.debezium.events import (
    FLAT_DELETED,
    Events,
    images_of,
    schema_and_event,
    stream_of,
)
from headrace.inputs.formats.debezium.lines import Lines, split_lines
from headrace.inputs.formats.debezium.source_tables import (
    Admission,
    RowOrigin,
    Selection,
    types_of,
)
from headrace.inputs.formats.debezium.values.mixed import Member, are_present, assemble
from headrace.inputs.formats.input_file import InputFile
from headrace.inputs.formats.json_records import (
    DIGITS_KEPT,
    DIGITS_PRINTED,
    ParsedJson,
    parse_lines,
)
from headrace.inputs.roles import check_column_count
from headrace.inputs.values.arrays import Integers, Mask, groups_of
from headrace.inputs.values.names import arrow_name
from headrace.inputs.values.sparseness import is_too_sparse

# The line and the text of some records, by their numbers in the chunk.
Locate = Callable[[Integers], Located]

_TOMBSTONE = r'(?m)(^null|"payload": ?null\})\r?$'
_BARE_TOMBSTONES = (
    "Flattened events have tombstones, which name no key, so their rows are not deleted; set "
    "Debezium's delete.tombstone.handling.mode=rewrite."
)


def batch_of_lines(
    file: InputFile, block: bytes, used: int, lines_before: int, *, has_more: bool = False
) -> Batch:
    """Read the first bytes of a block, which has one event on each line.

    With `has_more`, an event is known to follow them.
    """
    groups = list(split_lines(block, used))
    selection, roles = Selection(file.settings.options.source_table), EventRoles(file.settings)
    found: list[Events] = []
    odd: list[tuple[int, ParsedJson]] = []
    for lines in groups:
        events, rows = read_events(lines, roles, selection)
        found += events
        for number, line in zip(lines.numbers[rows].tolist(), lines.whole(rows), strict=True):
            is_exact = file.settings.has_decimals or line.startswith(b'{"schema"')
            digits_max = DIGITS_KEPT if is_exact else DIGITS_PRINTED
            odd += [(number, parsed) for parsed in parse_lines(line, 0, digits_max)]
    odd.sort(key=lambda record: record[0])
    is_bad = odd and not found and not selection.filtered and all(p.fault for _, p in odd)
    if is_bad and lines_before == 0 and not has_more and b"null" not in block[:used].split():
        raise file.unreadable(f"holds no JSON object on any line. {odd[0][1].fault}")
    gathered, reasons = gather_events(odd, roles, selection)
    locate = partial(_locate, groups, lines_before)
    batch = batch_of_events(file, [*found, *gathered], reasons, selection, locate)
    is_unmarked = any(e.stream.is_flat and FLAT_DELETED not in e.images for e in found)
    if (
        is_unmarked
        and batch.deletes is not None
        and not batch.deletes.any()
        and _has_tombstones(block)
    ):
        batch = replace(batch, notices=[*batch.notices, _BARE_TOMBSTONES])
    return replace(batch, text_bytes=sum(lines.bodies.nbytes for lines in groups))


def batch_of_values(file: InputFile, values: Sequence[ParsedJson]) -> Batch:
    texts = [(parsed.line, parsed.text) for parsed in values]
    selection = Selection(file.settings.options.source_table)
    found, reasons = gather_events(enumerate(values), EventRoles(file.settings), selection)
    batch = batch_of_events(
        file, found, reasons, selection, lambda some: [texts[n] for n in some.tolist()]
    )
    return replace(batch, text_bytes=sum(len(text) for _, text in texts))


def _has_tombstones(block: bytes) -> bool:
    return bool(pc.match_substring_regex(pa.array([block]), _TOMBSTONE)[0].as_py())


def _locate(groups: Sequence[Lines], lines_before: int, numbers: Integers) -> Located:
    texts: dict[int, bytes] = {}
    for lines in groups:
        rows = np.searchsorted(lines.numbers, numbers).clip(max=len(lines) - 1)
        rows = rows[lines.numbers[rows] == numbers]
        texts.update(zip(lines.numbers[rows].tolist(), lines.whole(rows), strict=True))
    return [
        (lines_before + number + 1, texts[number].decode(errors="backslashreplace"))
        for number in numbers.tolist()
    ]


def batch_of_events(
    file: InputFile,
    found: Sequence[Events],
    reasons: dict[int, str],
    selection: Selection,
    locate: Locate,
) -> Batch:
    """`reasons` are for the records that are no events, by their numbers."""
    roles = EventRoles(file.settings)
    parts = [changes_of(events, roles) for events in found]
    for part in parts:
        reasons |= part.reasons
    rejected = np.array(sorted(reasons), np.int64)
    rejects = [
        Reject(file.origin, line, reasons[number], text or "")
        for number, (line, text) in zip(rejected.tolist(), locate(rejected), strict=True)
    ]
    parts = sorted((part for part in parts if len(part.numbers)), key=lambda p: p.numbers[0])

    labels = np.repeat(np.arange(len(parts)), [len(part.numbers) for part in parts])
    numbers = np.concatenate([rejected[:0], *(part.numbers for part in parts)])
    order = np.argsort(numbers, kind="stable")
    labels, numbers = labels[order], numbers[order]
    places = [rows for _, rows in groups_of(labels)]
    columns, given = _columns(file, parts, places)

    def merged(masks: Sequence[Mask]) -> Mask:
        return np.concatenate([np.zeros(0, np.bool_), *masks])[order]

    rows = pa.table(columns)
    if len(numbers) and not columns:  # A table without columns would forget its rows.
        rows = pa.table({"": pa.nulls(len(numbers))})
    deletes, snapshots = merged([p.deletes for p in parts]), merged([p.snapshots for p in parts])
    has_key = np.ones(len(rows), np.bool_)
    for inputs in roles.key_among(columns):
        has_key &= np.any([are_present(columns[name]) for name in inputs], axis=0)
    if_stale = None
    if len(doubtful := np.flatnonzero(merged([part.doubtful for part in parts]))):
        if_stale = np.full(len(numbers), None)
        if_stale[doubtful] = [
            Reject(file.origin, line, MAY_LACK_SEQUENCE, text or "", Operation.DELETE)
            for line, text in locate(numbers[doubtful])
        ]
    origins = [_origin(part) for part in parts]
    return Batch(
        rows=rows,
        types=types_of(origins),
        notation=Notation.JSON,
        origin=file.origin,
        deletes=deletes,
        snapshots=snapshots if snapshots.any() else None,
        if_stale=if_stale,
        given=given,
        numbers=numbers,
        locate=lambda some: locate(numbers[some]),
        remake=partial(_remake, file, locate, numbers, deletes, rows),
        unparsed=rejects,
        filtered=selection.filtered,
        notices=list(selection.notices),
        settle=Admission(
            origins=origins,
            labels=labels,
            has_key=has_key,
            names_of=lambda row: _names_of(locate(numbers[[row]])[0][1] or "", roles),
            roles=roles,
            is_chosen=bool(selection.wanted),
        ),
    )


def _origin(part: RowChanges) -> RowOrigin:
    columns = [*part.columns, *part.names]
    return RowOrigin(stream=part.stream, columns=columns, types=part.types, notices=part.notices)


def _columns(
    file: InputFile, parts: Sequence[RowChanges], places: Sequence[Integers]
) -> tuple[dict[str, pa.Array], dict[str, Mask]]:
    """Return the parts' columns in the order of the file, and the rows that give each of some."""
    count = sum(map(len, places))
    spellings: dict[str, str] = {}
    pieces: dict[str, list[Member]] = {}
    given: dict[str, Mask] = {}
    for part, rows in zip(parts, places, strict=True):
        for own, values in part.columns.items():
            name = spellings.setdefault(own.lower(), arrow_name(own))
            pieces.setdefault(name, []).append((rows, values))
            if own in part.kept:
                given.setdefault(name, np.ones(count, np.bool_))[rows] = ~part.kept[own]
    check_column_count(len(pieces), file.origin)
    if is_too_sparse(count * len(pieces), sum(len(p.numbers) * len(p.columns) for p in parts)):
        raise InvalidInput(
            f"{file.origin} has events that share too few columns; name the tables to take with "
            "--set source_table=NAME,NAME."
        )
    return {name: assemble(own, count) for name, own in pieces.items()}, given


def _names_of(text: str, roles: EventRoles) -> list[str]:
    (parsed,) = parse_lines(text.replace("\n", " ").encode(), 0, DIGITS_KEPT)
    schema, event = schema_and_event(parsed.value, roles)
    if not isinstance(event, dict):
        return []
    after, before = images_of(event, schema, stream_of(event), roles)
    return list(before if after is None else after)


def _remake(
    file: InputFile,
    locate: Locate,
    numbers: Integers,
    deletes: Mask,
    whole: pa.Table,
    rows: Integers,
) -> pa.Table:
    """Return the table that some rows make by themselves, with their columns' names unchanged."""
    distinct = np.unique(numbers[rows])
    block = "\n".join((text or "").replace("\n", " ") for _, text in locate(distinct)).encode()
    again = batch_of_lines(file, block, len(block), 1)
    assert again.deletes is not None
    # A change is known by its event, and by whether it deletes.
    lines = np.array([line for line, _ in again.locate(np.arange(len(again.rows)))], np.int64)
    codes = 2 * distinct[lines - 2] + ~again.deletes
    wanted = 2 * numbers[rows] + ~deletes[rows]
    if not np.isin(wanted, codes).all():
        return whole.take(rows)
    spellings = {name.lower(): name for name in whole.column_names}
    table = again.rows.take(np.searchsorted(codes, wanted))
    return table.rename_columns([spellings.get(n.lower(), n) for n in table.column_names])
