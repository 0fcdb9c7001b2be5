"""Writing to the terminal. Results go to standard output, and everything else to standard error."""

import json
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice

from headrace.wording import counted as counted
from headrace.wording import describe_seconds as describe_seconds
from headrace.wording import describe_size as describe_size

DONE, FAILED, WRONG_USAGE, DONE_WITH_REJECTS = 0, 1, 2, 3
STOPPED_EARLY = "headrace: Stopped before the work was done; run the command again to carry on."

# Control characters, the marks that reverse the direction of text, and halves of surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ROWS_THAT_SET_WIDTHS = 1000
_COLUMN_WIDTH_MAX = 60
_ERASE_LINE = "\r\x1b[K"


def printable(text: str) -> str:
    """Escape what a terminal would act on. The escapes are JSON's, so JSON stays valid."""
    return _UNSAFE.sub(lambda found: json.dumps(found[0])[1:-1].replace("\x7f", "\\u007f"), text)


def say(line: str) -> None:
    print(printable(line), flush=True)


def say_json(report: object) -> None:
    print(json.dumps(report, default=str), flush=True)


def note(line: str) -> None:
    show_status("")
    print(printable(line), file=sys.stderr, flush=True)


def show_status(line: str) -> None:
    """On a terminal, show a line that the next one replaces."""
    if sys.stderr.isatty():
        sys.stderr.write(_ERASE_LINE + printable(line)[: shutil.get_terminal_size().columns - 1])
        sys.stderr.flush()


def describe_load(totals: Mapping[str, int]) -> str:
    files = f"Loaded {counted(totals.get('files_loaded', 0), 'file')}"
    for fate in ("skipped", "rejected"):
        if count := totals.get(f"files_{fate}"):
            files += f", {fate} {count:,}"
    if "messages" in totals:
        has_files = any(count for name, count in totals.items() if name.startswith("files_"))
        messages = counted(totals["messages"], "message")
        files = f"{files}, and read {messages}" if has_files else f"Read {messages}"
    return f"{files}: {describe_counts(totals)}"


def describe_counts(totals: Mapping[str, int]) -> str:
    def total(name: str) -> int:
        return totals.get(name, 0)

    deleted = f"{total('deleted'):,} deleted, " if total("deleted") else ""
    rare = "".join(f"{total(n):,} {n}, " for n in ("unchanged", "filtered") if total(n))
    return (
        f"{total('inserted'):,} inserted, {total('updated'):,} updated, {deleted}"
        f"{total('stale'):,} skipped as stale, {rare}{total('rejected'):,} rejected."
    )


def print_columns(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print aligned columns. The first rows set the widths, so any number can stream through."""
    cells = ([printable(cell) for cell in row] for row in chain([header], rows))
    first = list(islice(cells, _ROWS_THAT_SET_WIDTHS))
    widths = [
        min(_COLUMN_WIDTH_MAX, max(map(_width, column))) for column in zip(*first, strict=True)
    ]
    first.insert(1, ["-" * width for width in widths])
    for row in chain(first, cells):
        padded = (
            cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)
        )
        print("  ".join(padded).rstrip())


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth  # Its tables would slow every command's start.

    return wcswidth(text)
