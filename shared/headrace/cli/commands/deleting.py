"""`headrace delete` and `erase`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from headrace.cli.keys import key_of
from headrace.cli.output import DONE, FAILED, counted, note, say, say_json, show_status
from headrace.cli.tables import open_table
from headrace.errors import InvalidUsage
from headrace.inputs.roles import is_among
from headrace.sources.files import keys_in_file
from headrace.table.admin.deleting import Deletion
from headrace.table.admin.erasure import marking
from headrace.table.admin.erasure.erasing import EraseResult
from headrace.table.reading import stored_keys
from headrace.table.standalone import StandaloneWriter


def delete_rows(
    table: str, values: Sequence[str], where: str | None, *, dry_run: bool, as_json: bool
) -> int:
    view = open_table(table)
    view.catch_up()
    pairs = {value: value.partition("=") for value in values}
    given = [v for v, p in pairs.items() if p[1] and is_among(p[0], view.definition.sequence)]
    key, sequence = [value for value in values if value not in given], dict[str, object]()
    sequence.update(pairs[value][::2] for value in given)
    if bool(key) == (where is not None):
        raise InvalidUsage("Give either the row's key, as COLUMN=VALUE, or --where SQL.")
    deletion = Deletion(StandaloneWriter(view), sequence or None, dry_run, show_status)
    if where is None:
        done = deletion.of_keys(stored_keys(view, [key_of(view, key, "delete")]))
    else:
        done = deletion.where(where)
    show_status("")
    if as_json:
        counts = {"deleted": done.deleted, "stale": done.stale}
        say_json({"version": done.version, **counts, "dry_run": dry_run})
    else:
        newer = f" {counted(done.stale, 'row')} with a newer sequence stayed." * bool(done.stale)
        say(f"{'Would delete' if dry_run else 'Deleted'} {counted(done.deleted, 'row')}.{newer}")
    return DONE


def erase_keys(
    table: str,
    key: Sequence[str],
    file: str | None,
    redis_url: str | None,
    state_dir: str,
    confirm: Callable[[], bool],
    *,
    readmit: bool,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    from headrace.service.erasing import ServiceErasure

    if bool(key) == (file is not None):
        raise InvalidUsage("Give either one key, as COLUMN=VALUE, or --keys FILE.")
    if readmit and dry_run:
        raise InvalidUsage("--readmit destroys nothing, so it has no --dry-run; leave that out.")
    view = open_table(table)
    view.catch_up()
    keys = keys_in_file(view, file) if file else stored_keys(view, [key_of(view, key, "erase")])
    if readmit:
        count = marking.readmit(view, keys)
        say_json({"readmitted": count}) if as_json else say(f"Readmitted {counted(count, 'key')}.")
        return DONE
    erasure = ServiceErasure(view, keys, redis_url, Path(state_dir), show_status)
    done = erasure.preview()
    for line in [] if dry_run and as_json else _costs(done, erasure.damaged):
        show_status("")
        (say if dry_run else note)(line)
    if not dry_run:
        if sys.stdin is not None and sys.stdin.isatty() and file != "-" and not (yes or confirm()):
            return FAILED
        done = erasure.run()
    show_status("")
    if as_json:
        say_json({**asdict(done), "dry_run": dry_run})
        return DONE
    for line in [] if dry_run else _outcome(done):
        say(line)
    say(f"It {'would' if dry_run else 'could'} not reach:")
    for place in done.unreached:
        say(f"  - {place}")
    return DONE


def _costs(plan: EraseResult, damaged: Sequence[Path]) -> Iterator[str]:
    yield (
        f"Erasing {counted(plan.keys, 'key')} takes {counted(plan.rows, 'row')} and "
        f"{counted(plan.rejects, 'reject')}, and rewrites {counted(plan.files_rewritten, 'file')}."
    )
    if plan.absent:
        yield (
            f"Of those keys, {plan.absent:,} had no row. Unless that is as you expect, check the "
            "spelling; a derived key is given as the table stores it. Their later records are "
            "skipped too, until you --readmit them."
        )
    if plan.versions_lost:
        first, last = plan.oldest_version - plan.versions_lost, plan.oldest_version - 1
        versions = f"Versions {first} to {last}" if first < last else f"Version {first}"
        yield f"{versions} can then no longer be read or restored, for any key."
    else:
        yield "It costs no history."
    for name in plan.subscriptions_lost:
        yield f"The subscription {name} is not running, and must then start again from a snapshot."
    for folder in damaged:
        yield f"It deletes Redis's damaged files in {folder}."


def _outcome(done: EraseResult) -> Iterator[str]:
    yield (
        f"Erased {counted(done.keys, 'key')}, with {counted(done.rows, 'row')} and "
        f"{counted(done.rejects, 'reject')}. Versions from {done.oldest_version} on are kept."
    )
    for name in done.subscriptions_lost:
        yield f"The subscription {name} has missed changes; drop it, and start it again."
