"""Every version of a table, as deltalake reads it, beside a model that has read as far."""

from bisect import bisect_right
from collections import Counter, defaultdict
from functools import cache

import polars as pl
import pyarrow as pa
from deltalake import DeltaTable

from campaign.cluster import first_rows
from campaign.reading import all_stripe_starts, digest, hash_of, positions_by_version, rows_of


class Replay:
    def __init__(self, spec, folder, cursor_for):
        self._spec, self._folder, self._cursor_for = spec, folder, cursor_for
        self.cells = all_stripe_starts(folder)
        self._cell_of = cache(lambda key: self.cells[bisect_right(self.cells, hash_of(key)) - 1])
        self._models = {cell: spec.model(spec.columns) for cell in self.cells}
        self._cursors, self._touched = {}, set()
        self._expected = pl.DataFrame(schema=spec.schema)
        self.positions = []  # Each cell's, at each version.
        self.digests = []  # Of each version's rows, or None in the middle of a copy or an export.
        self.applied = defaultdict(dict)  # For each input, by cell: the version and the counts.

    def check(self):
        (self._folder / "_delta_log/_last_checkpoint").unlink(missing_ok=True)
        reader = DeltaTable(self._folder, version=0)
        for version, positions_at in enumerate(positions_by_version(self._folder)):
            now = {cell: positions_at(cell) for cell in self.cells}
            for cell, positions in now.items():
                if version == 1:
                    self._apply(cell, "upsert", first_rows(self._spec))
                self._catch_up(cell, positions, version)
            self.positions.append(now)
            reader.load_as_version(version)
            if any(map(_is_midway, now.values())) or not (
                version or self._spec.path == self._spec.name
            ):
                self.digests.append(None)
                assert pl.from_arrow(pa.table(reader.scan()))["id"].is_unique().all(), version
                continue
            found, expected = rows_of(reader, self._spec), self._expected_rows()
            self.digests.append(digest(expected))
            if digest(found) != self.digests[-1]:
                both = pl.concat(
                    [
                        found.with_columns(of=pl.lit("table")),
                        expected.with_columns(of=pl.lit("model")),
                    ]
                )
                differing = both.filter(pl.len().over(found.columns) != 2).sort("id")
                raise AssertionError(
                    f"Version {version} of {self._spec.name} is wrong: {differing}"
                )

    def _catch_up(self, cell, positions, version):
        before = self.positions[-1][cell] if self.positions else {}
        assert positions.keys() >= before.keys(), f"Version {version} has lost a position."
        for source in (name for name in positions if positions[name] != before.get(name)):
            if (cell, source) not in self._cursors:
                self._cursors[cell, source] = self._cursor_for(source)
            for name, operations in self._cursors[cell, source].take(positions[source]):
                assert cell not in self.applied[name], f"{name} is applied twice."
                counts = sum((self._apply(cell, *each) for each in operations), Counter())
                self.applied[name][cell] = version, counts

    def _apply(self, cell, operation, rows):
        model = self._models[cell]
        if isinstance(rows, pl.DataFrame):
            rows = (
                rows.filter([self._cell_of(key) == cell for key in rows["id"]]).to_dicts()
                if len(rows)
                else []
            )
        rows = [row for row in rows if self._cell_of(row["id"]) == cell]
        self._touched.update(row["id"] for row in rows)
        if operation in ("truncate", "sync"):
            self._touched.update(model.rows)
            emptied = model.apply("delete", [{"id": key} for key in model.rows])
            return Counter(emptied) + Counter(model.apply("upsert", rows))
        return Counter(model.apply(operation, rows))

    def _expected_rows(self):
        rows = []
        for key in self._touched:
            model = self._models[self._cell_of(key)]
            if self._spec.definition.get("scd2"):
                rows += model.versions_of(key)
            elif key in model.rows:
                rows.append(model.rows[key])
        if self._touched:
            kept = self._expected.filter(~pl.col("id").is_in(list(self._touched)))
            self._expected = pl.concat([kept, pl.DataFrame(rows, self._spec.schema)])
        self._touched = set()
        return self._expected


def _is_midway(positions):
    """A copy of a source table, and a sync of an export, may each take several commits."""
    if "postgres" in positions:
        return positions["postgres"][3] == 0
    return any(at[2] for source, at in positions.items() if "landing" in source)
