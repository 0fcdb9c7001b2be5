"""What a write means, as a dictionary that takes one record at a time."""

from collections import Counter


class Model:
    def __init__(self, columns, sequence=()):
        self.columns, self.sequence = columns, sequence
        self.rows = {}
        self._newest = {}  # Outlives a delete, as a tombstone does.

    def apply(self, operation, records):
        return dict(Counter(self._apply_one(operation, record) for record in records))

    def _apply_one(self, operation, record):
        key, sequence = record["id"], [record[name] for name in self.sequence]
        if sequence < self._newest.get(key, []):
            return "stale"
        self._newest[key] = sequence
        old = self.rows.pop(key, None)
        if operation == "delete":
            return "deleted" if old else "absent"
        base = old if old and operation == "patch" else dict.fromkeys(self.columns)
        self.rows[key] = base | record
        return "updated" if old else "inserted"
