"""`headrace run`: report what the service loads, and how it ended."""

import os
from collections.abc import Sequence
from pathlib import Path

from headrace.cli.commands.cluster.reporting import TerminalReporter
from headrace.cli.output import DONE, FAILED, STOPPED_EARLY, note, show_status
from headrace.cli.summary import note_unused_flags, summarise
from headrace.declaration import Declaration
from headrace.errors import InvalidUsage
from headrace.service.loading import load_folders
from headrace.service.supervision.stopping import StopRequest
from headrace.table.core import definition


def run_service(
    landing: Sequence[str],
    table: str,
    flags: Declaration,
    stop: StopRequest,
    *,
    glob: str | None,
    once: bool,
    groups: int | None,
    redis_url: str | None,
    state_dir: str,
    as_json: bool,
) -> int:
    for folder in landing:
        if os.path.exists(os.path.join(folder, definition.PATH)):
            raise InvalidUsage(
                f"{folder} is a table, and that comes last: headrace run LANDING... TABLE"
            )
    outcome = load_folders(
        landing,
        table,
        flags,
        stop,
        TerminalReporter(once=once),
        glob=glob,
        once=once,
        groups=groups,
        redis_url=redis_url,
        state_dir=Path(state_dir),
    )
    show_status("")
    note_unused_flags(outcome.view, flags.types)
    status = summarise(outcome.view, outcome.totals, as_json=as_json)
    if once and not outcome.is_done:
        note(STOPPED_EARLY)
        return FAILED
    return status if once else DONE
