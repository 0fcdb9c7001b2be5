"""Declaring how a table shapes its input, changing that, and the steps that make no sense."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from headrace.declaration import DeclaredShaping
from headrace.errors import InvalidUsage, did_you_mean
from headrace.inputs.fit.shaping.dependencies import reads, steps_behind
from headrace.inputs.fit.shaping.hashing import check_key, key_check
from headrace.inputs.fit.shaping.readings import possible_types
from headrace.inputs.fit.shaping.shaped_columns import table_type
from headrace.inputs.fit.shaping.sql import parse
from headrace.inputs.roles import is_among
from headrace.inputs.shaping import FILE, STEPS, WHERE, Shaping
from headrace.table.core.columns.rules import without_former
from headrace.table.core.definition import Definition, by_column, column_names
from headrace.table.core.documents import read_records
from headrace.table.core.journal import REPLAYABLE
from headrace.table.core.view import TableView
from headrace.table.journals.replayable import ReplayStatus, ReplayStatuses, numbered_batches

_NO_COLUMNS = pa.schema([])


def with_shaping(definition: Definition, given: DeclaredShaping) -> Definition:
    """Return the definition with the steps that are given, or raise for a mistake in them."""
    before = definition.shaping
    after = with_steps(before, given)
    if before.hash and after.hash:
        is_same = _plain(before, "hash") == _plain(after, "hash")
        check_key(Shaping() if is_same else before)
    else:
        after = replace(after, hash_key_check=key_check() if after.hash else None)
    # A column that has been hashed stays so when it is dropped, in case it comes back.
    for name in sorted(_plain(after, "hash") & _plain(after, "drop") - _plain(before, "hash")):
        raise InvalidUsage(f"Column {name!r} is both hashed and dropped; choose one.")
    # A dropped column comes back when a step is declared to make it.
    known = [*before.derive, *before.rename.values()]
    made = [name for name in (*after.derive, *after.rename.values()) if not is_among(name, known)]
    back = [name for name in made if is_among(name, before.unstored)]
    definition = without_former(replace(definition, shaping=after), back)
    check_shaping(definition, _NO_COLUMNS, before)
    return definition


def with_steps(shaping: Shaping, given: DeclaredShaping) -> Shaping:
    """Each step that is given replaces that step, and an empty one ends it."""
    if not isinstance(given.where, str | None):
        raise InvalidUsage(f"where must be SQL, such as \"country = 'DE'\", not {given.where!r}.")
    rename = _texts_by_column("rename", given.rename, '{"Cust No": "id"}')
    steps: dict[str, Any] = {
        "rename": {old.strip(): new for old, new in rename.items()},
        "derive": _texts_by_column("derive", given.derive, '{"day": "CAST(created_at AS DATE)"}'),
        "where": (given.where or "").strip() or None,
        "hash": [name.strip() for name in column_names("hash", given.hash or None)],
        "drop": [name.strip() for name in column_names("drop", given.drop or None)],
    }
    return replace(shaping, **{s: v for s, v in steps.items() if getattr(given, s) is not None})


def check_shaping(definition: Definition, schema: pa.Schema, before: Shaping | None = None) -> None:
    """With columns, also check the names and types that are read by expressions new since then."""
    shaping = definition.shaping
    if not shaping:
        return
    check_syntax(shaping)
    if reason := next(_conflicts(definition), None):
        raise InvalidUsage(reason)
    is_alike = before is not None and before.derive.keys() <= shaping.derive.keys()
    earlier = before.expressions if before and is_alike else {}
    for step, sql in shaping.expressions.items():
        if earlier.get(step) != sql and (fault := _fault_of_inputs(definition, schema, step)):
            raise InvalidUsage(f"{_subject(shaping, step)} is wrong: {fault}")


def check_syntax(shaping: Shaping) -> None:
    for step, sql in shaping.expressions.items():
        try:
            parse(sql)
        except InvalidUsage as error:
            raise InvalidUsage(f"{_subject(shaping, step)} is wrong: {error}") from None


def reshaped(
    view: TableView, given: DeclaredShaping, types: Mapping[str, Any] | None = None
) -> Definition:
    """Return a table's definition with other steps, or raise if its rows do not allow them.

    `types` are about to be declared, and are in Delta's JSON.
    """
    definition, before = view.definition, view.definition.shaping
    for name, kind in (types or {}).items():
        definition = definition.with_type(name, kind)
        if not is_among(name, before.drop):
            definition = without_former(definition, [name])
    changed = with_shaping(definition, given)
    check_shaping(changed, view.snapshot.schema, before)
    after = changed.shaping
    if view.snapshot.files or any(view.state.journals.values()):
        for name in definition.key:
            if _making_of(before, name) != _making_of(after, name):
                raise InvalidUsage(
                    f"That would change how the key column {name!r} is made, so later records "
                    "would miss their rows; load them into a new table."
                )
    for name in sorted(_plain(before, "hash") ^ _plain(after, "hash")):
        if _holds(view, name):
            raise InvalidUsage(
                f"The table holds {'hashed' if is_among(name, before.hash) else 'plain'} values "
                f"of {name!r}, in rows or in rejects, and would mix the two kinds; rename the "
                "input's column to a new one, only drop it, or load a new table."
            )
    for old, new in before.rename.items():
        is_exposed = after.renamed(old).lower() not in after.secrets
        if is_exposed and new.lower() in after.secrets:
            raise InvalidUsage(
                f"{old!r} would no longer become {new!r}, and would be stored as it is; rename "
                f"replaces all renames, so give that one again, or add {old!r} to drop."
            )
    return changed


def changed_steps(stored: Shaping, wanted: Shaping) -> list[str]:
    return [step for step in STEPS if _plain(stored, step) != _plain(wanted, step)]


def shaping_differences(stored: Shaping, wanted: Shaping) -> Iterator[str]:
    """Say what a table has in place of what is wanted, in the keywords of `Table.create`."""
    for step in changed_steps(stored, wanted):
        yield f"{step}={getattr(stored, step) or None!r}, not {getattr(wanted, step) or None!r}"
    if stored.hash and wanted.hash:
        check_key(stored)


def as_flags(shaping: Shaping, step: str) -> str:
    """Return a step as flags. One that the table lacks has the empty value that ends it."""
    value = getattr(shaping, step) or ""
    if isinstance(value, Mapping):
        values = [f"{name}={item}" for name, item in value.items()]
    else:
        values = [value if isinstance(value, str) else ",".join(value)]
    return " ".join(f"--{step} {shlex.quote(each)}" for each in values)


def describe_changes(stored: Shaping, wanted: Shaping) -> Iterator[str]:
    def shown(shaping: Shaping, step: str) -> str:
        value = getattr(shaping, step)
        if isinstance(value, Mapping):
            return ", ".join(f"{name}={item}" for name, item in value.items()) or "none"
        return (", ".join(value) if isinstance(value, list) else value) or "none"

    for step in changed_steps(stored, wanted):
        exposed = sorted(_plain(stored, step) - wanted.secrets) if step in ("hash", "drop") else []
        warning = f", which stores {', '.join(exposed)} in plain text" * bool(exposed)
        yield f"{step} from {shown(stored, step)} to {shown(wanted, step)}{warning}"


def _texts_by_column(keyword: str, given: object, example: str) -> dict[str, str]:
    texts = by_column(keyword, given, example)
    for name, value in texts.items():
        if not isinstance(value, str):
            raise InvalidUsage(f"{keyword} must be a dict such as {example}, not {given!r}.")
        if not value.strip():
            raise InvalidUsage(f"{keyword} has nothing for {name!r}; write it as in {example}.")
    return {name: value.strip() for name, value in texts.items()}


def _plain(shaping: Shaping, step: str) -> Any:
    """The case of a column's name makes no difference, nor does any order but that of `derive`."""
    if step == "rename":
        return {old.lower(): new.lower() for old, new in shaping.rename.items()}
    if step == "derive":
        return [(name.lower(), sql) for name, sql in shaping.derive.items()]
    return shaping.where if step == "where" else {name.lower() for name in getattr(shaping, step)}


def _subject(shaping: Shaping, step: str) -> str:
    sql = shaping.expressions[step]
    return f"The condition {sql!r}" if step == WHERE else f"The expression {sql!r} for {step!r}"


def _conflicts(definition: Definition) -> Iterator[str]:
    shaping, merging = definition.shaping, definition.merging
    roles = [(name, "in the key") for name in definition.key]
    ordered = [(name, "in the sequence") for name in definition.sequence]
    ordered += [(name, "the sequence of a group") for name in merging.sequence_groups]
    ordered += [(name, "a sum, min or max") for name in merging.aggregated("sum", "min", "max")]
    roles += [*ordered, *((name, "a partition column") for name in definition.partition_by)]
    merged = [*merging.aggregate, *merging.scd2_ignore]
    merged += [name for names in merging.sequence_groups.values() for name in names]
    roles += [(name, "merged by a rule") for name in merged]
    for name, role in roles:
        if is_among(name, shaping.drop):
            yield f"Column {name!r} is {role}, so it cannot be dropped; take it out of drop."
    for name, role in ordered:
        if is_among(name, shaping.hash):
            yield f"Column {name!r} is {role}, which a hash cannot be; take it out of hash."
    for name in shaping.hash:
        if table_type(name, _NO_COLUMNS, definition.roles)[0] not in (None, pa.string()):
            yield f"Column {name!r} is hashed, so it is stored as text; declare it a string."

    sources: dict[str, str] = {}
    for old, new in shaping.rename.items():
        if (other := sources.setdefault(new.lower(), old)) != old:
            yield (
                f"Both {other!r} and {old!r} are renamed to {new!r}; rename one, or derive "
                f"{new!r} from the two with COALESCE."
            )
        if shaping.renamed(new).lower() != new.lower():
            yield (
                f"{old!r} is renamed to {new!r}, which is renamed too, so an input's {new!r} could "
                "be either; use a name that the input does not have."
            )
    named = [*(name for name, _ in roles), *shaping.hash, *shaping.drop, *definition.types]
    named += [name for step in shaping.expressions for name in sorted(reads(shaping, step))]
    for name in named:
        if (new := shaping.renamed(name)).lower() != name.lower() and not is_among(
            name, shaping.derive
        ):
            yield f"Column {name!r} is renamed before anything else, so call it {new!r}."
    if is_among(FILE, [*shaping.derive, *shaping.rename.values()]):
        yield f"{FILE} stands for the file's path in expressions; give the column another name."
    steps = list(shaping.expressions)
    for position, step in enumerate(steps):
        for later in sorted(reads(shaping, step).intersection(steps[position + 1 :])):
            if later not in reads(shaping, later):
                yield f"{_subject(shaping, step)} reads {later!r}; derive that one first."
    yield from _conflicts_with_groups(definition)


def _conflicts_with_groups(definition: Definition) -> Iterator[str]:
    """A record that is stale for a group, or of another feed, does not show the group's values."""
    shaping, groups = definition.shaping, definition.merging.sequence_groups
    owners = {name.lower(): own for own, names in groups.items() for name in (own, *names)}
    for step in (step for step in shaping.expressions if not is_among(step, shaping.drop)):
        read = {name for each in steps_behind(shaping, [step]) for name in reads(shaping, each)}
        for name in sorted(read & owners.keys()):
            if owners[name] == owners.get(step) or is_among(step, [*groups, *definition.sequence]):
                continue
            fix = "filter that feed before it is loaded" if step == WHERE else None
            yield (
                f"{_subject(shaping, step)} reads {name!r} of the sequence group "
                f"{owners[name]!r}, which other records lack; "
                f"{fix or 'derive it from one group, and put it in that group'}."
            )


def _fault_of_inputs(definition: Definition, schema: pa.Schema, step: str) -> str | None:
    from headrace.inputs.fit.shaping.evaluating import mismatch

    shaping, roles = definition.shaping, definition.roles
    steps, expression = list(shaping.expressions), parse(shaping.expressions[step])
    position = steps.index(step)
    known = [*schema.names, *roles.types, *steps[:position], *shaping.rename.values()]
    known += [*shaping.hash, *shaping.drop, FILE]
    choices, is_typed = [], True
    for name in expression.inputs:
        root = name if is_among(name, known) else name.partition(".")[0]
        kind, is_declared = table_type(name, schema, roles)
        has_fields = root != name and table_type(root, schema, roles)[0] is not None
        if schema and kind is None and (has_fields or not is_among(root, known)):
            fix = (
                did_you_mean(name, known) or "if later input has it, declare its type, or drop it."
            )
            return f"the table has no column {name!r}; {fix}"
        if is_among(root, [*steps[position:], *shaping.hash]):  # Its type is that of its result.
            kind = None
        if name.lower() == FILE:
            kind, is_declared = pa.string(), True
        is_typed &= kind is not None
        choices.append((possible_types(kind, is_declared=is_declared), kind is None, False))
    found = mismatch(expression, tuple(choices), "condition" if step == WHERE else "")
    # An input of unknown type may be one that was not tried, such as an object.
    is_sure = is_typed or any(
        word in (found or "") for word in ("regex", "DATE_TRUNC", "time zone")
    )
    return f"{found}; correct it, or cast its inputs." if found and is_sure else None


def _making_of(shaping: Shaping, name: str) -> object:
    steps = [(step, shaping.expressions[step]) for step in steps_behind(shaping, [name])]
    return [(step, parse(sql).tree) for step, sql in steps], is_among(name, shaping.hash)


def _holds(view: TableView, name: str) -> bool:
    """Say whether rows, or rejects that a replay would not shape again, may have a column."""
    if (
        view.snapshot.files
        and table_type(name, view.snapshot.schema, replace(view.roles, types={}))[0]
    ):
        return True
    statuses = ReplayStatuses(view.storage)
    return any(
        batch.is_shaped
        and is_among(name, batch.rows.column_names)
        and (statuses.of(view.state, numbers) != ReplayStatus.REPLAYED).any()
        for segment in view.state.segments(REPLAYABLE)
        for numbers, batch in numbered_batches(read_records(view.storage, segment.path))
    )
