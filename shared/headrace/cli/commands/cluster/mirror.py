"""`headrace mirror`: report what the service mirrors, and how it ended."""

from collections import Counter
from pathlib import Path

from headrace.cli.commands.cluster.reporting import TerminalReporter
from headrace.cli.output import (
    DONE,
    DONE_WITH_REJECTS,
    FAILED,
    STOPPED_EARLY,
    counted,
    describe_counts,
    note,
    say,
    say_json,
    show_status,
)
from headrace.service.mirroring import run_mirror
from headrace.service.supervision.stopping import StopRequest
from headrace.sources.postgres.server.checks import NotReady
from headrace.sources.postgres.session import opened
from headrace.sources.postgres.settings import Mirror
from headrace.table.core.result import counts_of


def mirror_database(
    mirror: Mirror,
    stop: StopRequest,
    *,
    once: bool,
    groups: int | None,
    redis_url: str | None,
    state_dir: str,
    as_json: bool,
) -> int:
    try:
        outcome = run_mirror(
            mirror,
            stop,
            TerminalReporter(),
            once=once,
            groups=groups,
            redis_url=redis_url,
            state_dir=Path(state_dir),
        )
    except NotReady as error:
        for problem in error.problems:
            note(problem)
        note("headrace: The source is not ready, so nothing was changed; mend the above.")
        return FAILED
    show_status("")
    counts = {name: counts_of(result) for name, result in outcome.results.items()}
    totals = sum(map(Counter, counts.values()), Counter[str]())
    if as_json:
        tables = {n: {"version": r.version, **counts[n]} for n, r in outcome.results.items()}
        say_json({"tables": tables, "left_out": outcome.left_out, "failures": outcome.failures})
    else:
        say(f"Mirrored {counted(len(counts), 'table')}: {describe_counts(totals)}")
    for name in (name for name, result in outcome.results.items() if result.rejected):
        note(f"{name} has new rejects; 'headrace rejects TABLE' lists them.")
    for failure in outcome.failures:
        note(f"headrace: {failure}")
    if once and not outcome.is_done:
        note(STOPPED_EARLY)
    if not once:
        note("Its slot retains the server's log until it runs again, or until --remove.")
        return DONE
    if outcome.failures or not outcome.is_done:
        return FAILED
    return DONE_WITH_REJECTS if totals["rejected"] else DONE


def remove_mirror(mirror: Mirror, *, as_json: bool) -> int:
    with opened(mirror) as session:
        dropped, others = session.remove(), session.idle_slots()
    for warning in others:
        note(f"Warning: {warning}")
    if as_json:
        say_json({"dropped": dropped})
    elif dropped:
        say(f"Dropped {' and '.join(dropped)}. The tables stay in the lake.")
    else:
        say("The database has no slot or publication of this lake.")
    return DONE
