"""The renames and drops that a table does not allow, each with its fix."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from headrace.delta.column_references import following_renames
from headrace.delta.protocol import CHANGE_DATA_FEED, check_change_columns, is_active
from headrace.delta.row_tracking import check_is_not_hidden, hidden_columns
from headrace.errors import InvalidInput, InvalidUsage, did_you_mean
from headrace.inputs.column_change import ColumnChange
from headrace.inputs.fit.leaves import find_path
from headrace.inputs.fit.shaping.dependencies import all_reads, reads
from headrace.inputs.merging import PERIOD
from headrace.inputs.roles import is_among
from headrace.inputs.shaping import FILE
from headrace.inputs.values.names import check_new_names
from headrace.table.core.columns.rules import roles_after
from headrace.table.core.definition import Definition, by_column, column_names, stored_names
from headrace.table.core.view import TableView
from headrace.table.write.columns.rewriting import schema_after


def parse_column_change(
    renamed: Mapping[str, str] | None, dropped: str | Sequence[str] | None
) -> ColumnChange:
    """Check the renames and drops that a user gave, apart from any table."""
    renamed = by_column("rename_columns", renamed, '{"old": "new"}')
    names = column_names("drop_columns", dropped)
    for old in renamed:
        if not (isinstance(renamed[old], str) and renamed[old].strip()):
            raise InvalidUsage(f"Give the column {old!r} a new name, not {renamed[old]!r}.")
        if is_among(old, names):
            raise InvalidUsage(f"Column {old!r} is both renamed and dropped; choose one.")
    return ColumnChange(renamed={old: new.strip() for old, new in renamed.items()}, dropped=names)


def checked(view: TableView, definition: Definition, asked: ColumnChange) -> ColumnChange:
    """Return what is left to do, in the schema's spelling. So it is safe to ask twice."""
    schema, shaping = view.snapshot.schema, definition.shaping
    former = {old.lower(): new for old, new in shaping.former.items()}
    for name in (n for n in (*asked.renamed, *asked.dropped) if not is_among(n, schema.names)):
        if name.lower() not in former or former[name.lower()] != asked.after(name):
            raise InvalidUsage(_no_column(view, name))
    stored = dict(
        zip(stored_names([*asked.renamed], schema.names), asked.renamed.values(), strict=True)
    )
    change = ColumnChange(
        renamed={old: new for old, new in stored.items() if old in schema.names and old != new},
        dropped=[n for n in stored_names(asked.dropped, schema.names) if n in schema.names],
    )
    faults = (_faults_of_drops, _faults_of_new_names)
    if fault := next((f for find in faults for f in find(view, definition, change)), None):
        raise InvalidUsage(fault)
    after = schema_after(schema, change)
    following_renames(view.snapshot, after, {}, change.renamed)  # It may refuse.
    try:
        check_is_not_hidden(after, hidden_columns(view.snapshot))
        check_new_names(after, schema, roles_after(definition.partition_by, change))
        if is_active(view.snapshot, "changeDataFeed", CHANGE_DATA_FEED):
            check_change_columns(after)
    except InvalidInput as error:
        raise InvalidUsage(str(error)) from None
    return change


def _no_column(view: TableView, name: str) -> str:
    schema = view.snapshot.schema
    if not schema:
        return (
            "The table has no columns yet; to rename or drop those of its input, use --rename or "
            "--drop."
        )
    if find_path(schema, name):
        return f"{name!r} is a field, and only whole columns can be renamed or dropped."
    if (today := view.definition.shaping.aliases(name)[1:2]) and is_among(today[0], schema.names):
        return f"The table has no column {name!r}; it is called {today[0]!r} now."
    fix = did_you_mean(name, schema.names) or f"its columns are {', '.join(schema.names[:12])}."
    return f"The table has no column {name!r}; {fix}"


def _faults_of_drops(
    view: TableView, definition: Definition, change: ColumnChange
) -> Iterator[str]:
    shaping, merging = definition.shaping, definition.merging
    for name in (*change.renamed, *change.dropped):
        if merging.scd2 and is_among(name, PERIOD):
            yield f"A table with scd2 needs {name}, under that name; leave it as it is."
    roles = {
        "in the key": definition.key,
        "in the sequence": definition.sequence,
        "a partition column": definition.partition_by,
    }
    for name in change.dropped:
        for role in (role for role, names in roles.items() if is_among(name, names)):
            yield (
                f"Column {name!r} is {role}, so it cannot be dropped; copy the rows into a new "
                "table that has no need of it."
            )
        is_made = is_among(name, shaping.derive)
        is_read = any(name.lower() in reads(shaping, step) for step in shaping.expressions)
        if (is_made or is_read) and not is_among(name, shaping.drop):
            drop = shlex.quote(",".join([*shaping.drop, name]))
            yield (
                f"Column {name!r} is {'made' if is_made else 'read'} by an expression; change "
                f"--derive or --where so that it is not, or add --drop {drop}, which leaves it to "
                "the expressions alone."
            )
    for sequence, members in merging.sequence_groups.items():
        kept = [name for name in members if change.after(name)]
        if kept and not change.after(sequence):
            yield f"Column {sequence!r} is the sequence of {', '.join(kept)}; drop those with it."
        if not kept and change.after(sequence):
            yield f"That would leave the sequence group of {sequence!r} empty; drop that one too."


def _faults_of_new_names(
    view: TableView, definition: Definition, change: ColumnChange
) -> Iterator[str]:
    shaping, merging, options = definition.shaping, definition.merging, view.options
    columns = view.snapshot.schema.names
    ruled = [*definition.types, *shaping.derive, *shaping.hash, *shaping.drop, *all_reads(shaping)]
    ruled += [*shaping.rename.values(), *merging.aggregate, *merging.scd2_ignore]
    ruled += [name for own, names in merging.sequence_groups.items() for name in (own, *names)]
    # The steps of a column that is dropped stay, and would be taken for the other's.
    staying = [*shaping.derive, *shaping.hash, *shaping.drop, *shaping.rename.values()]
    of_input = [*(options.csv_columns or ()), (options.delete_when or "").partition("=")[0].strip()]
    after = [name.lower() for name in change.all_after(columns)]
    for old, new in change.renamed.items():
        if old.lower() == new.lower() and after.count(new.lower()) == 1:
            continue
        if after.count(new.lower()) > 1:
            yield (
                f"The table would have two columns called {new!r}; choose another name, or rename "
                "or drop the other one in the same command."
            )
        if new.lower() == FILE and shaping.expressions:
            yield f"{FILE} stands for the file's path in expressions; choose another name."
        if is_among(new, shaping.secrets) or (is_among(new, staying) and not change.after(new)):
            yield (
                f"The table's shaping has a step for {new!r}, which input may still have; choose "
                f"another name for {old!r}."
            )
        if is_among(new, ruled) and not is_among(new, columns):
            yield (
                f"The table has a type or a rule for a column {new!r} already; choose another "
                f"name, or call the column {old!r} in those until it is renamed."
            )
        if is_among(new, shaping.rename) and shaping.renamed(new).lower() != old.lower():
            yield (
                f"The table renames its input's {new!r} to {shaping.renamed(new)!r}; choose "
                "another name, or end that with --rename first."
            )
        if is_among(new, of_input) and is_among(new, columns):
            yield (
                f"csv_columns or delete_when has {new!r}, which would then be another column; set "
                "that option to none, and set it again afterwards."
            )
