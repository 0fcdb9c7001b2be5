"""Where a block of CSV has quoted text, and so where its records begin and end.

Arrow's parser lets a stray quote swallow the following lines, and does not say which line a row
came from. This module finds both out.
"""

import re
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np

from headrace.inputs.values.arrays import Integers, Mask, count_of, positions_of

_NOWHERE = np.zeros(0, np.int64)
_NEUTRAL = ord("x")
_JUDGED_LINES_MAX = 20  # After a quote that nothing closes, these are searched for rows.


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How a file writes its records. `quote` and `escape` are empty where it has none."""

    separator: bytes
    line_end: bytes
    width: int
    key_positions: tuple[int, ...] = ()
    is_spaced: bool = False
    quote: bytes = b'"'
    escape: bytes = b""
    is_quote_given: bool = False
    # One that is not given is Spark's: a backslash, which counts only inside quotes.
    is_escape_given: bool = False

    @cached_property
    def quoted_cell(self) -> re.Pattern[bytes]:
        quote, separator = re.escape(self.quote), re.escape(self.separator)
        inside = rb"(?:[^%b]++|%b%b)*+" % (quote, quote, quote)
        return re.compile(rb"(?<![^%b\r\n])%b%b%b" % (separator, quote, inside, quote))

    @cached_property
    def record(self) -> re.Pattern[bytes]:
        return re.compile(rb"(?:%b|[^%b])*+" % (self.quoted_cell.pattern, self.line_end))

    def cells_of(self, text: bytes) -> list[bytes]:
        """Split a record, leaving its quoted cells empty."""
        return self.quoted_cell.sub(b"", text).split(self.separator)


@dataclass(frozen=True, kw_only=True)
class Quoting:
    """A block as one dialect reads it."""

    block: bytes
    dialect: Dialect
    masked: bytes  # The block, with a letter in place of each character that is escaped.
    # The positions at which quoted text opens and closes, alternately. A doubled quote may show as
    # a close and an open. An odd count means that the block ends inside quotes.
    edges: Integers = field(default_factory=lambda: _NOWHERE)
    spans_lines: bool = True  # Some cell may hold a line end.
    # The byte ranges of the lines whose quotes make no sense.
    broken: list[tuple[int, int]] = field(default_factory=list)
    # The quotes that may open a cell of several lines, or be strays before several rows.
    doubts: list[int] = field(default_factory=list)
    flaws: int = 0  # Those of both kinds, and the quotes that stand inside an unquoted cell.

    def end_of_whole_records(self) -> int:
        end = len(self.block)
        while (end := self.masked.rfind(self.dialect.line_end, 0, end)) >= 0:
            before = int(np.searchsorted(self.edges, end))
            if before % 2 == 0:
                break
            end = int(self.edges[before - 1])
        return end + 1

    def records(self, end: int) -> list[tuple[int, bytes, bytes]]:
        """Return each record that is not empty or broken.

        That is the count of lines before it, its text, and its text as Arrow gets it.
        """
        breaks = positions_of(memoryview(self.block)[:end], ord(self.dialect.line_end))
        is_escaped = np.frombuffer(self.masked, np.uint8)[breaks] == _NEUTRAL
        outside = np.flatnonzero((np.searchsorted(self.edges, breaks) % 2 == 0) & ~is_escaped)
        starts = [0, *(breaks[outside] + 1).tolist()]
        broken, escape = {start for start, _ in self.broken}, self.dialect.escape
        return [
            (line, text, self.for_arrow(start, start + len(text)) if escape else text)
            for line, start, stop in zip(
                [0, *(outside + 1).tolist()], starts, [*starts[1:], end], strict=True
            )
            if start not in broken and (text := self.block[start:stop].rstrip(b"\r\n"))
        ]

    def for_arrow(self, start: int, stop: int) -> bytes:
        """Arrow drops every escape character, so one that escapes nothing is doubled."""
        text = self.block[start:stop]
        if not self.dialect.escape or self.dialect.escape not in text:
            return text
        first, last = np.searchsorted(self._plain_escapes, [start, stop])
        doubled, escape = self._plain_escapes[first:last] - start, ord(self.dialect.escape)
        return np.insert(np.frombuffer(text, np.uint8), doubled, escape).tobytes()

    @cached_property
    def _plain_escapes(self) -> Integers:
        escapes = positions_of(self.block, ord(self.dialect.escape))
        active = _active_escapes(self.block, self.dialect)
        if not self.dialect.is_escape_given:
            active = active[np.searchsorted(self.edges, active) % 2 == 1]
        is_active = np.zeros(len(self.block), np.bool_)
        is_active[active] = is_active[active + 1] = True
        return escapes[~is_active[escapes]]


def find_quoting(block: bytes, dialect: Dialect, *, is_last: bool) -> Quoting:
    """Backslashes are taken for escapes only where the quotes make more sense that way."""
    plain = _unread(block, dialect)
    if regular := _as_regular(plain, is_last):
        return regular
    if dialect.escape or dialect.is_escape_given or b"\\" + dialect.quote not in block:
        return _scan_irregular(plain, is_last)
    escaped = _unread(block, replace(dialect, escape=b"\\"))
    readings = (_scan_irregular(each, is_last) for each in (plain, escaped))
    return _as_regular(escaped, is_last) or min(readings, key=lambda reading: reading.flaws)


def _unread(block: bytes, dialect: Dialect) -> Quoting:
    masked = block
    if dialect.escape and dialect.escape in block:
        characters = np.frombuffer(block, np.uint8).copy()
        characters[_active_escapes(block, dialect) + 1] = _NEUTRAL
        masked = characters.tobytes()
    return Quoting(block=block, dialect=dialect, masked=masked)


def _active_escapes(block: bytes, dialect: Dialect) -> Integers:
    """Return the escape characters that make the next one plain. Before a letter, none does."""
    escapes = positions_of(memoryview(block)[:-1], ord(dialect.escape))
    run_starts = np.maximum.accumulate(np.where(np.diff(escapes, prepend=-2) > 1, escapes, 0))
    escapes = escapes[(escapes - run_starts) % 2 == 0]
    special = dialect.quote + dialect.escape
    special += dialect.separator + b"\r\n" if dialect.is_escape_given else b""
    return np.extract(np.isin(np.frombuffer(block, np.uint8)[escapes + 1], list(special)), escapes)


def _as_regular(unread: Quoting, is_last: bool) -> Quoting | None:
    """The quick way, for a block whose quotes all stand at the ends of cells."""
    block, dialect = unread.masked, unread.dialect
    if not dialect.quote or dialect.quote not in block:
        return replace(unread, spans_lines=bool(dialect.escape))
    characters, quotes = np.frombuffer(block, np.uint8), positions_of(block, ord(dialect.quote))
    may_touch_quote = np.zeros(256, np.bool_)
    may_touch_quote[list(dialect.separator + dialect.quote + b"\r\n")] = True
    # At either end of the block, a quote is taken for its own neighbour.
    if not (
        may_touch_quote[characters.take(quotes[0::2] - 1, mode="clip")].all()
        and may_touch_quote[characters.take(quotes[1::2] + 1, mode="clip")].all()
    ):
        return None
    breaks = positions_of(block, ord(dialect.line_end))
    is_inside = np.searchsorted(quotes, breaks) % 2 == 1
    if len(quotes) % 2 and (is_last or is_inside.all()):
        return None
    if is_inside.any() and _may_swallow_rows(block, dialect, quotes, breaks, is_inside):
        return None
    # Arrow also ends a row at a line end of the other kind.
    other = ord("\r" if dialect.line_end == b"\n" else "\n")
    spans_lines = bool(is_inside.any() or dialect.escape) or (
        other in block and count_of(block, other) > np.sum(characters[breaks - 1] == other)
    )
    return replace(unread, edges=quotes, spans_lines=bool(spans_lines))


def _may_swallow_rows(
    block: bytes, dialect: Dialect, quotes: Integers, breaks: Integers, is_inside: Mask
) -> bool:
    """Only a cell with a line that has a row's separators needs a closer look."""
    characters, inner = np.frombuffer(block, np.uint8), np.flatnonzero(is_inside)
    starts, stops = breaks[inner], np.append(breaks, len(block))[inner + 1]
    is_wide = np.ones(len(inner), np.bool_)
    if dialect.width > 1:
        separators = np.append(positions_of(block, ord(dialect.separator)), len(block))
        first = np.searchsorted(separators, starts)
        is_wide = separators.take(first + dialect.width - 2, mode="clip") < stops
        if not dialect.is_spaced:
            is_wide &= characters.take(separators[first] + 1, mode="clip") != ord(" ")
    if not is_wide.any():
        return False
    openings = quotes[0::2]
    openings = openings[(characters[openings - 1] != ord(dialect.quote)) | (openings == 0)]
    suspects = np.unique(openings[np.searchsorted(openings, starts[is_wide]) - 1])
    record_starts = np.append(0, breaks[~is_inside] + 1)
    records = record_starts[np.searchsorted(record_starts, suspects, side="right") - 1]
    return any(
        (cell := dialect.quoted_cell.match(block, opening))
        and _judge(block, dialect, start, opening, cell.end()) is not _Quote.OPENS_CELL
        for start, opening in zip(records.tolist(), suspects.tolist(), strict=True)
    )


def _scan_irregular(unread: Quoting, is_last: bool) -> Quoting:
    block, dialect = unread.masked, unread.dialect
    line_end, field_ends = dialect.line_end, dialect.separator + b"\r\n"
    edges: list[int] = []
    broken, doubts = [], []
    position = record_start = loose = 0
    while (opening := block.find(dialect.quote, position)) >= 0:
        record_start = max(record_start, block.rfind(line_end, position, opening) + 1)
        if not (cell := dialect.quoted_cell.match(block, opening)):
            if opening and block[opening - 1] not in field_ends:
                # As in 5" disk: inside a field, a quote is only a character.
                position, loose = opening + 1, loose + 1
                continue
            if not is_last and (record_start or not _is_before_rows(block, dialect, opening)):
                edges.append(opening)  # The next block begins with this record.
                break
        elif block[(stop := cell.end()) : stop + 1] in field_ends:
            verdict = _Quote.OPENS_CELL
            if block.find(line_end, opening, stop) >= 0 and (
                is_last or _end_of_record(block, dialect, record_start) < len(block)
            ):
                verdict = _judge(block, dialect, record_start, opening, stop)
            if verdict is not _Quote.STRAY:
                doubts += [opening] if verdict is _Quote.DOUBTFUL else []
                edges += [opening, stop - 1]
                position = stop
                continue
        position = block.find(line_end, opening) + 1
        if position == 0 and not is_last:
            break
        position = position or len(block)
        broken.append((record_start, position))
        record_start = position
    flaws = len(broken) + len(doubts) + loose
    found = np.array(edges, np.int64)
    return replace(unread, edges=found, broken=broken, doubts=doubts, flaws=flaws)


class _Quote(Enum):
    """The verdict on a quote at the start of a field."""

    OPENS_CELL = auto()
    STRAY = auto()
    DOUBTFUL = auto()


def _judge(block: bytes, dialect: Dialect, record_start: int, opening: int, stop: int) -> _Quote:
    """Say whether quotes on different lines make one cell, or are strays in different rows."""
    before = dialect.cells_of(block[record_start:opening])[:-1]
    after = dialect.cells_of(block[stop : _end_of_record(block, dialect, record_start)])[1:]
    first, *lines = block[opening + 1 : stop - 1].split(dialect.line_end)
    own = [*before, *first.split(dialect.separator)]
    rows, is_whole = _count_rows(lines, after, own, dialect), len(own) == dialect.width
    if rows < (1 if is_whole else 2):
        return _Quote.OPENS_CELL
    if len(before) + 1 + len(after) != dialect.width:
        return _Quote.STRAY
    return _Quote.OPENS_CELL if dialect.is_quote_given else _Quote.DOUBTFUL


def _is_before_rows(block: bytes, dialect: Dialect, opening: int) -> bool:
    """Tell a stray quote that nothing closes from a cell that is longer than a block."""
    first, *lines = block[opening + 1 :].split(dialect.line_end, _JUDGED_LINES_MAX + 1)
    own = [*dialect.cells_of(block[:opening])[:-1], *first.split(dialect.separator)]
    return _count_rows(lines[:-1], [], own, dialect) > 0


def _count_rows(lines: list[bytes], after: list[bytes], own: list[bytes], dialect: Dialect) -> int:
    """Count the quoted lines that pass for rows like `own`, if at least half of them do.

    `after` holds the cells that follow the last of them.
    """
    numbered = [at for at in dialect.key_positions if at < len(own) and own[at].strip().isdigit()]

    def is_row(line: bytes, rest: list[bytes]) -> bool:
        quoted = line.split(dialect.separator)
        # Prose has a space after its commas, and JSON is indented.
        is_prose = not dialect.is_spaced and any(
            cell[:1] in (b" ", b"\t") and not mine.startswith(b" ")
            for cell, mine in zip(quoted[:2], own + own, strict=False)
        )
        cells = quoted + rest
        is_wide = len(cells) == dialect.width and not is_prose
        return is_wide and all(cells[at].strip().isdigit() for at in numbered)

    verdicts = [is_row(line, []) for line in lines[:-1] if line.strip()]
    verdicts += [is_row(line, after) for line in lines[-1:]]
    return sum(verdicts) if 2 * sum(verdicts) >= len(verdicts) else 0


def _end_of_record(block: bytes, dialect: Dialect, start: int) -> int:
    found = dialect.record.match(block, start)
    return found.end() if found else start
