"""`headrace changes`: a subscription as JSON Lines on standard output."""

import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from headrace.cli.output import DONE, FAILED, note, printable
from headrace.errors import InvalidUsage
from headrace.feed.lines import lines
from headrace.feed.subscription import subscribe, unsubscribe


def print_changes(
    tables: Sequence[str], since: str, output: str, *, follow: bool, **keywords: Any
) -> int:
    start: Any = int(since) if since.isdecimal() else since
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(*([KeyboardInterrupt] if follow else [])),
        subscribe(tables, since=start, follow=follow, **keywords) as batches,
    ):
        for batch in batches:
            sys.stdout.writelines(printable(line) + "\n" for line in lines(batch, output))
            sys.stdout.flush()
            batch.ack()
    return DONE


def drop_subscription(tables: Sequence[str], name: str | None) -> int:
    if name is None:
        raise InvalidUsage("--drop needs the subscription's --name.")
    existed = unsubscribe(tables, name)
    note(f"Dropped {name}." if existed else f"headrace: There is no subscription named {name}.")
    return DONE if existed else FAILED
