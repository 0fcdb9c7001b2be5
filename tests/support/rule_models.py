"""What aggregates, sequence groups and histories mean, one record at a time."""

from collections import Counter

from support.model import Model

FUNCTIONS = {
    "sum": lambda old, new: old + new,
    "min": min,
    "max": max,
    "first": lambda old, new: old,
    "last_non_null": lambda old, new: new,
}


class CombiningModel(Model):
    def __init__(self, columns, sequence=(), aggregate=None, sequence_groups=None, most=2**63 - 1):
        super().__init__(columns, sequence)
        self.aggregate, self.groups, self.most = aggregate or {}, sequence_groups or {}, most

    def truncate(self):
        self.rows, self._newest = {}, {}

    def _apply_one(self, operation, record):
        key, sequence = record["id"], [record[name] for name in self.sequence]
        is_stale, old = sequence < self._newest.get(key, []), self.rows.get(key)
        if operation == "delete" or (is_stale and not old):
            return super()._apply_one(operation, record)
        given = record if operation == "patch" else dict.fromkeys(self.columns) | record
        row, left = dict(old or dict.fromkeys(self.columns)), dict(given)
        leads = is_behind = False
        for name, columns in self.groups.items():
            cells = {column: left.pop(column) for column in (name, *columns) if column in left}
            if given.get(name) is not None:
                if row[name] is None or given[name] >= row[name]:
                    row, leads = row | cells, True
                else:
                    is_behind = True
        has_values = False
        for name, function in self.aggregate.items():
            if (value := left.pop(name, None)) is not None:
                has_values = True
                if not is_stale or function in ("sum", "min", "max"):
                    row[name] = (
                        value if row[name] is None else FUNCTIONS[function](row[name], value)
                    )
                is_whole_sum = function == "sum" and isinstance(value, int)
                if is_whole_sum and not -self.most - 1 <= row[name] <= self.most:
                    return "rejected"
        self.rows[key] = row if is_stale else row | left
        if not is_stale:
            self._newest[key] = sequence
        sets_nothing = is_behind and not has_values and left.keys() == {"id"}
        if (is_stale or sets_nothing) and not leads:
            return "stale"
        return "updated" if old else "inserted"


class HistoryModel:
    """It keeps every record, and works the versions out afresh. Without a sequence, time counts."""

    def __init__(self, columns, sequence=(), ignored=()):
        self.columns, self.sequence = columns, sequence
        self._tracked = [name for name in columns if name not in (*sequence, *ignored)]
        self._records, self._time = {}, 0

    def apply(self, operation, records):
        return dict(Counter(self._apply_one(operation, record) for record in records))

    def truncate(self):
        self.apply("delete", [{"id": key} for key in self.rows])

    @property
    def rows(self):
        return {row["id"]: row for row in self.versions if row["__END_AT"] is None}

    @property
    def versions(self):
        found = []
        for _, records in sorted(self._records.items()):
            current = None
            for place, row in sorted(records.items()):
                at = dict(zip(self.sequence, place, strict=True)) if place[1:] else place[0]
                if current and row and all(current[name] == row[name] for name in self._tracked):
                    current.update(row)
                    continue
                if current:
                    current["__END_AT"] = at
                if current := row and row | {"__START_AT": at, "__END_AT": None}:
                    found.append(current)
        return found

    def _apply_one(self, operation, record):
        self._time += 1
        place = tuple(record[name] for name in self.sequence) or (self._time,)
        records = self._records.setdefault(record["id"], {})
        old = records.get(max((at for at in records if at <= place), default=None))
        if operation == "delete":
            records[place] = None
            return "deleted" if old else "absent"
        records[place] = (
            old if old and operation == "patch" else dict.fromkeys(self.columns)
        ) | record
        return "updated" if old else "inserted"
