"""Running a table's expressions over a batch: the derived columns in turn, and then `where`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from headrace.forking import POLARS
from headrace.inputs.batch import Operation
from headrace.inputs.fit.inference import storable_type
from headrace.inputs.fit.shaping.columns import joined, parts_of
from headrace.inputs.fit.shaping.dependencies import steps_behind
from headrace.inputs.fit.shaping.shaped_columns import ShapedColumns, table_type
from headrace.inputs.fit.shaping.sql import Expression, parse
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.shaping import WHERE
from headrace.inputs.values.arrays import Integers, Mask, to_mask
from headrace.inputs.values.plain_arrays import are_given

if TYPE_CHECKING:
    from headrace.inputs.fit.shaping.evaluating import Outcome


def derived_type(sql: str, columns: pa.Schema) -> pa.DataType:
    """Return the type of an expression's results, for a table that needs it before any row."""
    POLARS.check()
    from headrace.inputs.fit.shaping.evaluating import result_type

    expression, roles = parse(sql), Roles(key=())
    kinds = [table_type(name, columns, roles)[0] or pa.string() for name in expression.inputs]
    kind = result_type(expression, kinds)
    return pa.string() if kind == pa.null() else storable_type(sql, kind)


class Deriver:
    """Adds the derived columns to one batch, and notes the rows on which each step fails."""

    def __init__(
        self,
        columns: ShapedColumns,
        schema: pa.Schema,
        roles: Roles,
        *,
        due: Mapping[str, Mask] | None = None,
        checks_names: bool = True,
    ) -> None:
        """With `due`, each step is only for some rows, and the others have its result already."""
        self._columns, self._schema, self._roles = columns, schema, roles
        self._due, self._checks_names = due, checks_names
        self._identity = [*roles.key, *roles.sequence]
        self._for_deletes = steps_behind(roles.shaping, self._identity)
        self._none: Mask = np.zeros(columns.count, np.bool_)
        self.failed: dict[str, Mask] = {}  # By step. A step fails too where its input has.
        self.causes = np.full(columns.count, -1)  # For each row, its first in `reasons`.
        self.reasons: list[str] = []

    def run(self) -> Mask:
        """Return the rows that `where` leaves out."""
        shaping = self._roles.shaping
        for name, sql in shaping.derive.items():
            self._derive(name, parse(sql))
            self._columns.underived.discard(name.lower())
        return self._judge(parse(shaping.where)) if shaping.where else self._none

    def _derive(self, name: str, expression: Expression) -> None:
        columns, step, reader = self._columns, name.lower(), f"the expression for {name!r}"
        deletes, is_identity = columns.deletes, is_among(name, self._identity)
        due = self._rows_of(step) & (True if step in self._for_deletes else ~deletes)
        reads_itself = any(is_among(n.partition(".")[0], [name]) for n in expression.columns)
        reads_itself |= is_among(name, expression.columns)
        is_whole, is_partial = self._givenness(expression)
        own = columns.values(name) if columns.has(name) else None
        has_own = self._none  # A delete or a patch may give the result in place of the inputs.
        if own is not None and not reads_itself:
            if columns.batch.operation is Operation.PATCH:
                has_own = ~deletes & ~is_whole & columns.gives(name)
            if (due & deletes).any():
                has_own = has_own | (deletes & are_given(own) & ~self._has_values(expression))
        due = due & ~has_own
        if expression.columns and all(columns.values(n) is None for n in expression.columns):
            is_upsert = columns.batch.operation is Operation.UPSERT and not deletes.all()
            if is_identity and self._checks_names and due.any() and (own is None or is_upsert):
                raise columns.lacks(expression.columns[0], reader)
            due = due & ~deletes
        self._check_names(expression, reader, due & is_whole & ~deletes, is_needed=is_identity)
        outcome = self._outcome(step, reader, expression, due, is_whole, is_partial)

        is_computed = due & is_whole
        if not (is_computed.any() or self.failed[step].any()):
            return
        # A row that has failed keeps its input for a replay, but must not pass that off as its key.
        keeps_own = has_own | ~self._rows_of(step)
        if reads_itself and not is_among(name, self._roles.key):
            keeps_own = keeps_own | self.failed[step]
        kept = [] if own is None else list(parts_of(own, keeps_own))
        given = columns.gives(name) if reads_itself else is_whole | has_own
        if self._due is not None:
            given = np.where(self._rows_of(step), given, columns.gives(name))
        columns.set(name, joined([*outcome.parts, *kept], columns.count), given)

    def _judge(self, expression: Expression) -> Mask:
        """A patch that lacks the inputs would add a row for a key that has been left out."""
        due = self._rows_of(WHERE) & ~self._columns.deletes
        is_whole = self._givenness(expression)[0] | (not expression.columns)
        self._check_names(expression, "where", due & is_whole, is_needed=True)
        outcome = self._outcome(WHERE, "where", expression, due, is_whole, ~is_whole)
        left_out = self._none.copy()
        for rows, values in outcome.parts:
            left_out[rows] = ~to_mask(values.cast(pa.bool_()))
        return left_out

    def _rows_of(self, step: str) -> Mask:
        return ~self._none if self._due is None else self._due.get(step, self._none)

    def _givenness(self, expression: Expression) -> tuple[Mask, Mask]:
        """Return the rows that give every input, and those that change only some."""
        columns = self._columns
        if expression.inputs and not expression.columns and columns.file is None:
            return columns.deletes | (columns.batch.operation is not Operation.PATCH), self._none
        is_whole, changes_some = ~self._none, self._none
        for name in expression.columns:
            is_whole = is_whole & (gives := columns.gives(name))
            if not is_among(name, self._roles.key):
                changes_some = changes_some | gives
        is_whole = is_whole | columns.deletes
        return is_whole, changes_some & ~is_whole

    def _has_values(self, expression: Expression) -> Mask:
        inputs = (self._columns.input(name).values for name in expression.inputs)
        return np.asarray(np.logical_and.reduce([~self._none, *map(are_given, inputs)]))

    def _check_names(
        self, expression: Expression, reader: str, rows: Mask, *, is_needed: bool
    ) -> None:
        for name in expression.columns if self._checks_names and rows.any() else ():
            if name.lower() not in self.failed:
                self._columns.check_has(name, reader, is_needed=is_needed)

    def _outcome(
        self,
        step: str,
        reader: str,
        expression: Expression,
        due: Mask,
        is_whole: Mask,
        is_partial: Mask,
    ) -> "Outcome":
        POLARS.check()
        from headrace.inputs.fit.shaping.evaluating import Outcome, evaluate

        failed, subject = self._none.copy(), reader[0].upper() + reader[1:]
        if step == WHERE:
            subject = "The condition of where"
        for name in expression.columns:
            for earlier in {name.lower(), name.lower().partition(".")[0]} & self.failed.keys():
                failed |= due & self.failed[earlier]
        needs = ", ".join(map(repr, expression.columns))
        reason = f"{subject} reads {needs}, and this change leaves some out; send them too."
        failures: list[tuple[Integers, str]] = [
            (np.flatnonzero(due & is_partial & ~failed), reason)
        ]
        outcome = Outcome()
        if len(rows := np.flatnonzero(due & is_whole & ~failed)):
            inputs = [self._columns.input(name) for name in expression.inputs]
            wanted = self._wanted(step)
            outcome = evaluate(expression, inputs, rows, wanted)
            kinds = {p.values.type for p in outcome.parts if p.values.null_count < len(p.values)}
            is_new = not wanted and table_type(step, self._schema, self._roles)[0] is None
            is_of_text = bool(inputs) and all(each.kind == pa.string() for each in inputs)
            if is_new and (is_of_text or (pa.string() in kinds and len(kinds) > 1)):
                outcome = evaluate(expression, inputs, rows, "text")
            failures += [
                (own, f"{subject} fails: {why}; correct the row, or the expression.")
                for own, why in outcome.failures
            ]
        for own, reason in (failure for failure in failures if len(failure[0])):
            failed[own] = True
            self.causes[own[self.causes[own] < 0]] = len(self.reasons)
            self.reasons.append(reason)
        self.failed[step] = failed
        return outcome

    def _wanted(self, step: str) -> str:
        if step == WHERE:
            return "condition"
        is_text = table_type(step, self._schema, self._roles)[0] == pa.string()
        return "text" if is_text or is_among(step, self._roles.shaping.hash) else ""
