"""Deleting stored rows that a user names, by their keys or by a condition."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from headrace.errors import InvalidUsage
from headrace.forking import POLARS
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.fit.shaping.shaped_columns import ShapedColumns
from headrace.inputs.fit.shaping.sql import parse
from headrace.inputs.merging import END_AT
from headrace.inputs.roles import Roles
from headrace.inputs.values.arrays import Mask, to_mask
from headrace.parallel import gather
from headrace.table.core.fence import Preempted
from headrace.table.core.provenance import Provenance
from headrace.table.core.result import WriteResult, counts_of
from headrace.table.core.view import TableView
from headrace.table.reading import chosen_columns, read_live_rows, rows_of_keys
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.truncation.floors import compare, given_floor, typed
from headrace.table.write.write import Write

_KEYS_A_COMMIT = 500_000


class Condition:
    """A SQL condition on stored rows, which means what it would as a table's `where`."""

    def __init__(self, view: TableView, sql: str) -> None:
        if not isinstance(sql, str) or not sql.strip():
            raise InvalidUsage("Give a SQL condition, such as \"status = 'test'\".")
        try:
            self._expression = parse(sql)
        except InvalidUsage as error:
            raise InvalidUsage(f"The condition {sql!r} cannot be used: {error}") from None
        self._view, self.sql = view, sql
        known = {name.lower() for name in view.snapshot.schema.names}
        inputs = (name.lower() for name in self._expression.inputs)
        self.names = list({n if n in known else n.partition(".")[0] for n in inputs})
        if self.names:
            chosen_columns(view.snapshot.schema, self.names)

    def is_met(self, rows: pa.Table) -> Mask:
        POLARS.check()
        from headrace.inputs.fit.shaping.evaluating import evaluate

        view, is_met = self._view, np.zeros(len(rows), np.bool_)
        if not len(rows):
            return is_met
        roles = Roles(key=(), types=view.roles.types, learned=view.roles.learned)
        columns = ShapedColumns(Batch(rows=rows), view.snapshot.schema, roles, None)
        for name in (name for name in self._expression.inputs if columns.values(name) is None):
            if rows[columns.name_of(name)].null_count < len(rows):
                raise InvalidUsage(f"The table has no field {name!r}; correct the condition.")
        inputs = list(map(columns.input, self._expression.inputs))
        outcome = evaluate(self._expression, inputs, np.arange(len(rows)), "condition")
        for _, why in outcome.failures:
            raise InvalidUsage(f"The condition {self.sql!r} fails: {why}; correct it.")
        for own, values in outcome.parts:
            is_met[own] = to_mask(values.cast(pa.bool_()))
        return is_met


@dataclass(frozen=True)
class Deletion:
    """Deletes of rows as they are stored. Each has its row's own sequence, unless one is given."""

    standalone: StandaloneWriter
    sequence: Mapping[str, object] | object = None
    dry_run: bool = False
    on_progress: Callable[[str], None] = lambda line: None

    def of_keys(self, keys: pa.Table) -> WriteResult:
        """The keys are as the table stores them."""
        return self._delete([keys], None)

    def where(self, sql: str) -> WriteResult:
        """All rows are judged before any is deleted, so a condition that fails deletes none."""
        view = self.standalone.view
        view.catch_up()
        condition = Condition(view, sql)
        found = view.at_latest(lambda: list(self._matching(condition)))
        groups = gather(found, len, _KEYS_A_COMMIT)
        return self._delete(list(map(pa.concat_tables, groups)), condition)

    def _matching(self, condition: Condition) -> Iterator[pa.Table]:
        view = self.standalone.view
        files, is_history = list(view.snapshot.files.values()), view.definition.merging.scd2
        for number, file in enumerate(files):
            self.on_progress(f"Searching file {number + 1:,} of {len(files):,}...")
            rows = read_live_rows(view.storage, file, self._columns(condition))
            rows = rows.filter(rows[END_AT].is_null()) if is_history else rows
            keys = rows.filter(condition.is_met(rows)).select(self._names(view.definition.key))
            yield from (
                keys[at : at + _KEYS_A_COMMIT] for at in range(0, len(keys), _KEYS_A_COMMIT)
            )

    def _delete(self, groups: list[pa.Table], condition: Condition | None) -> WriteResult:
        view, totals = self.standalone.view, Counter[str]()
        definition, notices = view.definition, dict[str, None]()
        if definition.merging.scd2 and definition.sequence and self.sequence is None:
            raise InvalidUsage(
                "A table with scd2 ends its rows at a sequence; give one, as in "
                f"{definition.sequence[0]}=VALUE (sequence=... in Python)."
            )
        if self.sequence is not None and not definition.sequence:
            raise InvalidUsage("The table has no sequence, so delete without one.")
        for keys in groups:
            result = self._delete_some(keys.drop_null(), condition)
            totals.update(counts_of(result))
            notices |= dict.fromkeys(result.notices)
            self.on_progress(f"Deleted {totals['deleted']:,} rows...")
        return WriteResult(
            version=view.version,
            deleted=totals["deleted"],
            stale=totals["stale"],
            notices=tuple(notices),
        )

    def _delete_some(self, keys: pa.Table, condition: Condition | None) -> WriteResult:
        """A row that another writer changes meanwhile is judged again."""
        view = self.standalone.view
        read = partial(self._current, keys, condition)
        while True:
            rows, version = view.at_latest(read), view.snapshot.version
            batch = self._deletes(rows)
            if self.dry_run or not len(rows):
                stale = self._count_newer(rows)
                return WriteResult(version=view.version, deleted=len(rows) - stale, stale=stale)

            def check(rows: pa.Table = rows, version: int = version) -> None:
                if view.snapshot.version != version and not read().equals(rows):
                    raise Preempted("A row has changed since it was chosen.")

            provenance = Provenance("delete", (condition.sql,) if condition else ())
            with suppress(Preempted):
                write = Write(batches=[batch], precondition=check, provenance=provenance)
                return self.standalone.write(write)

    def _current(self, keys: pa.Table, condition: Condition | None) -> pa.Table:
        """Return the keys that are to go, with their rows' sequences."""
        view, index = self.standalone.view, self.standalone.writer.index
        rows = rows_of_keys(view, index, keys, self._columns(condition))
        rows = rows.filter(condition.is_met(rows)) if condition else rows
        return rows.select(self._names([*view.definition.key, *view.definition.sequence]))

    def _count_newer(self, rows: pa.Table) -> int:
        view = self.standalone.view
        if self.sequence is None:
            return 0
        stored = rows.select(self._names(view.definition.sequence))
        order = compare(view.definition, stored, given_floor(view, self.sequence))
        return int(np.count_nonzero(~np.logical_or.reduce(order)))

    def _deletes(self, rows: pa.Table) -> Batch:
        view = self.standalone.view
        if self.sequence is not None:
            given = typed(given_floor(view, self.sequence), view.columns(view.definition.sequence))
            for name in given.column_names:
                at = rows.schema.get_field_index(name)
                rows = rows.set_column(at, name, pa.repeat(given[name][0], len(rows)))
        # A snapshot's row may have no sequence, and then neither has its delete.
        lacks = [to_mask(rows[name].is_null()) for name in self._names(view.definition.sequence)]
        is_unordered = np.logical_or.reduce([np.zeros(len(rows), np.bool_), *lacks])
        return Batch(
            rows=rows,
            operation=Operation.DELETE,
            is_shaped=True,
            is_strict=True,
            snapshots=is_unordered if is_unordered.any() else None,
        )

    def _columns(self, condition: Condition | None) -> pa.Schema:
        definition = self.standalone.view.definition
        names = [*definition.key, *definition.sequence, *(condition.names if condition else ())]
        names += [END_AT] * definition.merging.scd2
        return self.standalone.view.columns(list(dict.fromkeys(self._names(names))))

    def _names(self, names: list[str]) -> list[str]:
        return list(self.standalone.view.columns(names).names)
