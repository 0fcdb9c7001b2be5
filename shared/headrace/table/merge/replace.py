"""The rule for whole rows."""

from headrace.table.merge.keyed import KeyedChanges
from headrace.table.merge.last_record import edits_by_last_record
from headrace.table.merge.protocol import Edits, StoredRows


class Replace:
    """The rule that a key's last record is its row. It reads no stored cell."""

    def stored_columns(self, changes: KeyedChanges) -> None:
        return None

    def apply(self, changes: KeyedChanges, stored: StoredRows) -> Edits:
        rows = changes.rows
        return edits_by_last_record(
            changes, lambda is_written: rows if is_written.all() else rows.filter(is_written)
        )
