"""`headrace compact`, `refresh`, `vacuum` and `verify`, which work in this process."""

from dataclasses import asdict, replace
from pathlib import Path

from headrace.cli.output import DONE, FAILED, counted, describe_size, say, say_json
from headrace.cli.tables import open_table
from headrace.cluster.core.transport.settings import group_cache_dirs
from headrace.mirroring import source_differences
from headrace.options import parse_retention
from headrace.service.configuration.config import nearby_mirror_url
from headrace.service.running import running_fills
from headrace.table.admin.compacting import compact_now
from headrace.table.buckets.refresh import Refresher
from headrace.table.index.index_folder import default_cache_dir
from headrace.table.maintenance.vacuum import vacuum
from headrace.table.maintenance.verify import verify


def compact_table(table: str, *, full: bool, as_json: bool) -> int:
    done, rewritten, version, left = compact_now(open_table(table), default_cache_dir(), full=full)
    if as_json:
        say_json({**asdict(done), "vectors_rewritten": rewritten, "version": version})
        return DONE
    if done.files_added:
        say(
            f"Compacted {counted(done.files_removed, 'file')} into {done.files_added:,}, with "
            f"{counted(done.rows_rewritten, 'row')}. The table is at version {version}."
        )
    elif not rewritten:
        say("No file is worth rewriting.")
    if rewritten:
        say(f"Rewrote {counted(rewritten, 'deletion vector')}, without rewriting their data.")
    if left:
        say(
            f"Trino cannot read the deletion vectors of {counted(left, 'file')}; compact again "
            "with --full, or after setting max_vectors_on_disk=none."
        )
    return DONE


def refresh_table(table: str, redis_url: str | None, state_dir: str, *, as_json: bool) -> int:
    view = open_table(table)
    fills = running_fills(view, redis_url, Path(state_dir))
    refreshed = Refresher(view, fills).run_all_now() if fills else 0
    if as_json:
        say_json({"is_served": fills is not None, "refreshed": refreshed})
    elif fills:
        say(f"Recounted the buckets of {counted(refreshed, 'partition')}.")
    else:
        say(f"No service in {state_dir} has this table, and the next writer counts afresh anyway.")
    return DONE


def vacuum_table(
    table: str, retention: str | None, *, dry_run: bool, force: bool, as_json: bool
) -> int:
    done = vacuum(open_table(table), parse_retention(retention), dry_run=dry_run, force=force)
    if as_json:
        say_json({**asdict(done), "dry_run": dry_run})
        return DONE
    for path in done.paths if dry_run else ():
        say(path)
    kept = (
        "" if done.oldest_version is None else f" Versions from {done.oldest_version} on are kept."
    )
    verb = "Would delete" if dry_run else "Deleted"
    say(f"{verb} {counted(len(done.paths), 'file')}, {describe_size(done.size)}.{kept}")
    return DONE


def verify_table(
    table: str, redis_url: str | None, state_dir: str, *, repair: bool, source: bool, as_json: bool
) -> int:
    view = open_table(table)
    differences = (
        source_differences(view, nearby_mirror_url(view.storage.location)) if source else ()
    )
    caches = [default_cache_dir(), *group_cache_dirs(Path(state_dir))]
    found = verify(view, caches, running_fills(view, redis_url, Path(state_dir)), repair=repair)
    found = replace(found, problems=(*found.problems, *differences))
    if as_json:
        say_json({"ok": found.ok, **asdict(found)})
    else:
        for line in (*(f"Repaired: {problem}" for problem in found.repaired), *found.problems):
            say(line)
        verdict = counted(len(found.problems), "problem") if found.problems else "no problems"
        checked = f"{counted(found.rows, 'row')} in {counted(found.files, 'file')}"
        say(f"Checked {checked}{' against the source' * source}: {verdict}.")
    return DONE if found.ok else FAILED
