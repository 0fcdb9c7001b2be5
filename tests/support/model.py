"""What a write means, as a dictionary that takes one record at a time."""

from collections import Counter


class Model:
    def __init__(self, columns, sequence=()):
        self.columns, self.sequence = columns, sequence
        self.rows = {}
        self._newest = {}  # Outlives a delete, as a tombstone does.
        self._erased = {}  # Each key's last sequence, or None if no record of it counts.

    def apply(self, operation, records):
        return dict(Counter(self._apply_one(operation, record) for record in records))

    def remembered(self):
        return dict(self.rows), dict(self._newest)

    def restore(self, remembered):
        before, (self.rows, self._newest) = self.rows, map(dict, remembered)
        changes = [(before.get(key), self.rows.get(key)) for key in {*before, *self.rows}]
        effects = ((old, new) for old, new in changes if old != new)
        return dict(
            Counter("deleted" if not b else "updated" if a else "inserted" for a, b in effects)
        )

    def erase(self, key):
        self._erased[key] = self._newest.pop(key, None) or self._erased.get(key)
        return int(self.rows.pop(key, None) is not None)

    def readmit(self, key):
        return int(self._erased.pop(key, False) is not False)

    def _apply_one(self, operation, record):
        key, sequence = record["id"], [record[name] for name in self.sequence]
        if key in self._erased and (self._erased[key] is None or sequence <= self._erased[key]):
            return "stale"
        if sequence < self._newest.get(key, []):
            return "stale"
        self._newest[key] = sequence
        old = self.rows.pop(key, None)
        if operation == "delete":
            return "deleted" if old else "absent"
        base = old if old and operation == "patch" else dict.fromkeys(self.columns)
        self.rows[key] = base | record
        return "updated" if old else "inserted"
