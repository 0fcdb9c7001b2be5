"""Where a block of CSV has quoted text, and so where its records begin and end.

Arrow's parser lets a quote that is never closed swallow the following lines, and does not say which
line a row came from. This module finds both out.
"""

import re
from dataclasses import dataclass

import numpy as np

from headrace.inputs.arrays import Integers, positions_of

_QUOTE = ord('"')
_CLOSING_RUN = re.compile(rb'"+')


@dataclass(frozen=True)
class Quoting:
    block: bytes
    line_end: bytes
    # The positions at which quoted text opens and closes, alternately. A doubled quote may show as
    # a close and an open. An odd count means that the block ends inside quotes.
    edges: Integers
    broken: list[tuple[int, int]]  # The byte ranges of the lines whose quotes make no sense.

    def end_of_whole_records(self) -> int:
        end = len(self.block)
        while (end := self.block.rfind(self.line_end, 0, end)) >= 0:
            before = int(np.searchsorted(self.edges, end))
            if before % 2 == 0:
                break
            end = int(self.edges[before - 1])
        return end + 1

    def records(self, end: int) -> list[tuple[int, bytes]]:
        """Return each record that is not empty or broken, with the count of lines before it."""
        breaks = positions_of(memoryview(self.block)[:end], ord(self.line_end))
        outside = np.flatnonzero(np.searchsorted(self.edges, breaks) % 2 == 0)
        starts = [0, *(breaks[outside] + 1).tolist()]
        broken = {start for start, _ in self.broken}
        return [
            (line, text)
            for line, start, stop in zip(
                [0, *(outside + 1).tolist()], starts, [*starts[1:], end], strict=True
            )
            if start not in broken and (text := self.block[start:stop].rstrip(b"\r\n"))
        ]


def find_quoting(block: bytes, separator: bytes, line_end: bytes, *, is_last: bool) -> Quoting:
    if b'"' not in block:
        return Quoting(block, line_end, np.zeros(0, np.int64), [])
    characters, quotes = np.frombuffer(block, np.uint8), positions_of(block, _QUOTE)
    may_touch_quote = np.zeros(256, np.bool_)
    may_touch_quote[list(separator + b'"\r\n')] = True
    # At either end of the block, a quote is taken for its own neighbour.
    if (
        not (is_last and len(quotes) % 2)
        and may_touch_quote[characters.take(quotes[0::2] - 1, mode="clip")].all()
        and may_touch_quote[characters.take(quotes[1::2] + 1, mode="clip")].all()
    ):
        return Quoting(block, line_end, quotes, [])
    return _scan_irregular(block, separator + b"\r\n", line_end, is_last)


def _scan_irregular(block: bytes, field_ends: bytes, line_end: bytes, is_last: bool) -> Quoting:
    edges: list[int] = []
    broken = []
    position = record_start = 0
    while (opening := block.find(b'"', position)) >= 0:
        record_start = max(record_start, block.rfind(line_end, position, opening) + 1)
        if opening and block[opening - 1] not in field_ends:
            position = opening + 1  # As in 5" disk: inside a field, a quote is only a character.
            continue
        closing = _find_closing(block, opening)
        if closing is None and not is_last:
            edges.append(opening)
            break
        if closing is not None and block[closing + 1 : closing + 2] in field_ends:
            edges += [opening, closing]
            position = closing + 1
            continue
        position = block.find(line_end, opening) + 1
        if position == 0 and not is_last:
            break
        position = position or len(block)
        broken.append((record_start, position))
        record_start = position
    return Quoting(block, line_end, np.array(edges, np.int64), broken)


def _find_closing(block: bytes, opening: int) -> int | None:
    for run in _CLOSING_RUN.finditer(block, opening + 1):
        if len(run[0]) % 2:
            return run.end() - 1
    return None
