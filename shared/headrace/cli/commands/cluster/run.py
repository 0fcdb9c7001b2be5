"""`headrace run`: report what the service loads, and how it ended."""

from collections.abc import Sequence
from pathlib import Path

from headrace.cli.commands.cluster.reporting import TerminalReporter
from headrace.cli.output import DONE, FAILED, STOPPED_EARLY, note, show_status
from headrace.cli.summary import note_unused_flags, summarise
from headrace.declaration import Declaration
from headrace.service.loading import load_folders
from headrace.service.supervision.stopping import StopRequest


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
    outcome = load_folders(
        landing,
        table,
        flags,
        stop,
        TerminalReporter(),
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
