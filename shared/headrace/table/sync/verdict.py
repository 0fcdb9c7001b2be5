"""Which tables can be synced, and which exports are refused before anything is written."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.errors import InvalidInput, InvalidUsage
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.fit.conform import bad_rows
from headrace.table.core.definition import Definition
from headrace.wording import counted

_GUARDED_ROWS_MIN = 101


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What an export is called, and what its user has allowed."""

    subject: str = "The export"
    is_forced: bool = False
    is_strict: bool = False  # One bad row refuses it.
    takes_any_rejects: bool = False  # Otherwise it is refused if most of its rows are bad.
    how_to_force: str = "pass force=True"


def check_syncable(definition: Definition, format: str = "auto") -> None:
    if format in ("debezium", "dms"):
        raise InvalidUsage(
            f"Files in the format {format} hold changes, not the whole table, so they cannot be "
            "synced; use the mode upsert."
        )
    if columns := list(definition.merging.aggregate):
        raise InvalidUsage(
            f"The table aggregates {columns[0]!r}, so its rows are not those of any export, and it "
            "cannot be synced; use the mode upsert, or a table without aggregates."
        )


def check_last_line(chunk: Batch, rejects: Sequence[Reject]) -> None:
    """A file that ends in the middle of a bad record was most likely cut off there."""
    last = chunk.unterminated_line
    for reject in rejects if last is not None else ():
        if (reject.line or 0) + reject.record.count("\n") >= (last or 0):
            raise InvalidInput(
                f"{chunk.origin} seems cut off, because its last line, {last:,}, is bad and has no "
                "line end. Export it again, or end that line if the file is whole."
            )


def check_records(
    terms: Terms, *, records: int, rejected: int, first: Reject | None, stored: int
) -> None:
    if first is not None and terms.is_strict:
        raise bad_rows(first, rejected)
    if not records and stored:
        raise InvalidInput(
            f"{terms.subject} has no rows, so it would delete the table's "
            f"{counted(stored, 'row')}. Export it again; to empty the table, call Table.truncate."
        )
    if first is not None and 2 * rejected > records and not terms.takes_any_rejects:
        raise InvalidInput(
            f"{terms.subject} is refused, because {rejected:,} of its {counted(records, 'record')} "
            f"are bad. Correct it, or the table's types. {first}"
        )


def check_deletes(terms: Terms, *, deletes: int, stored: int) -> None:
    if stored >= _GUARDED_ROWS_MIN and 2 * deletes > stored and not terms.is_forced:
        raise InvalidInput(
            f"{terms.subject} is refused, because it would delete {deletes:,} of the table's "
            f"{stored:,} rows. If it really is the whole table, {terms.how_to_force}."
        )
