"""`headrace files`: what happened to each file of a table's landing folders."""

from dataclasses import asdict

from headrace.cli.output import DONE, FAILED, counted, note, print_columns, say, say_json
from headrace.cli.tables import open_table
from headrace.errors import InvalidUsage
from headrace.sources.landing.reports import LandedFile, landed_files, queue_again


def print_files(table: str, path: str | None, *, as_json: bool) -> int:
    reports = landed_files(open_table(table), path, note)
    if path is not None and not reports:
        note(f"headrace: {path} is not in the table's landing folders, and is not in its seen log.")
        return FAILED
    if as_json:
        for report in reports:
            say_json(asdict(report) | {"modified": report.modified.isoformat()})
    elif reports:
        has_several = len({report.folder for report in reports}) > 1
        header = ["file", "modified", "status", "rows", "rejected", "version", "reason"]
        print_columns(header, (_cells(report, with_folder=has_several) for report in reports))
    else:
        note("The table has seen no landed files.")
    return DONE


def reload_files(table: str, path: str | None, *, force: bool, as_json: bool) -> int:
    if not path:
        raise InvalidUsage("--reload needs the PATH of the file, or subfolder, to load again.")
    queued = queue_again(open_table(table), path, note, force=force, how_to_force="add --force")
    if not queued:
        note(f"headrace: {path} is not in the table's landing folders; put it back and touch it.")
        return FAILED
    if as_json:
        say_json({"queued": queued})
    else:
        say(f"Queued {counted(len(queued), 'file')} for the running service, or the next run.")
    return DONE


def _cells(report: LandedFile, *, with_folder: bool) -> list[str]:
    numbers = [
        f"{report.rows:,}",
        f"{report.rejected:,}",
        "" if report.version is None else str(report.version),
    ]
    is_read = report.rows or report.status == "loaded"
    name = f"{report.folder}/{report.path}" if with_folder else report.path
    return [
        name,
        report.modified.isoformat(),
        report.status,
        *(numbers if is_read else [""] * 3),
        report.reason or "",
    ]
