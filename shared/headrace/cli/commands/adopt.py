"""`headrace adopt` and `repair`."""

from dataclasses import asdict

from headrace.cli.output import DONE, DONE_WITH_REJECTS, counted, note, say, say_json
from headrace.cli.tables import open_table
from headrace.options import parse_options
from headrace.storage.storage import Storage
from headrace.table.admin.adoption import adopt
from headrace.table.admin.repair import RepairResult, repair
from headrace.table.admin.status import count_live_rows
from headrace.table.core.definition import column_names


def adopt_table(
    table: str,
    *,
    key: list[str] | None,
    sequence: list[str] | None,
    shards: int,
    deletion_vectors: bool | None,
    options: dict[str, str],
    repair: bool,
    as_json: bool,
) -> int:
    view, repaired = adopt(
        Storage(table),
        key=column_names("--key", key),
        sequence=column_names("--sequence", sequence),
        shards=shards,
        deletion_vectors=deletion_vectors,
        options=parse_options(options),
        may_repair=repair,
    )
    rows = count_live_rows(view)
    if not view.may_mask and deletion_vectors is None:
        note(
            "The table has no deletion vectors, so an update rewrites the files that hold its keys."
        )
    if not view.options.auto_vacuum:
        note("Its history is not vacuumed until 'headrace alter TABLE --set auto_vacuum=true'.")
    if as_json:
        say_json(
            {
                "version": view.version,
                "rows": rows,
                "deletion_vectors": view.may_mask,
                **asdict(repaired),
            }
        )
    else:
        outcome = f" {_describe(repaired)}" if repair else ""
        say(f"Adopted {counted(rows, 'row')}, at version {view.version}.{outcome}")
    return DONE if repaired == RepairResult() else DONE_WITH_REJECTS


def repair_table(table: str, *, as_json: bool) -> int:
    repaired = repair(open_table(table))
    say_json(asdict(repaired)) if as_json else say(_describe(repaired))
    return DONE if repaired == RepairResult() else DONE_WITH_REJECTS


def _describe(repaired: RepairResult) -> str:
    if repaired == RepairResult():
        return "No key is doubled or null."
    return (
        f"Moved {counted(repaired.duplicate_rows, 'duplicate row')} and "
        f"{repaired.null_key_rows:,} with a null key to the rejects."
    )
