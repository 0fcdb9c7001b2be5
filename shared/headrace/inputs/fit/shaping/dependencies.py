"""What each expression of a table rests on. Names are in lower case."""

from collections.abc import Collection, Iterable

from headrace.inputs.fit.shaping.sql import parse
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.shaping import Shaping, Unfinished


def reads(shaping: Shaping, step: str) -> set[str]:
    """Return the columns that a step may read: `a.b` is a column, or else a field of `a`."""
    names = {name.lower() for name in parse(shaping.expressions[step]).columns}
    return names | {name.partition(".")[0] for name in names}


def all_reads(shaping: Shaping) -> set[str]:
    return {name for step in shaping.expressions for name in reads(shaping, step)}


def steps_behind(shaping: Shaping, names: Iterable[str]) -> list[str]:
    """Return the steps that it takes to make some columns, in their order."""
    wanted, steps = {name.lower() for name in names}, []
    for step in reversed(shaping.expressions):
        if step in wanted:
            steps.append(step)
            wanted |= reads(shaping, step)
    return steps[::-1]


def key_inputs(roles: Roles) -> list[str]:
    """Return the columns of a renamed input from which the key is made."""
    return sorted({each.lower() for name in roles.key for each in inputs_of(roles.shaping, name)})


def inputs_of(shaping: Shaping, name: str) -> list[str]:
    """Return a column itself, or those that it is derived from, in their own letter case."""
    names = [name]
    for derived, sql in reversed(list(shaping.derive.items())):
        if is_among(derived, names):
            names = [n for n in names if n.lower() != derived.lower()] + parse(sql).columns
    return list(dict.fromkeys(names))


def steps_to_finish(
    shaping: Shaping, unfinished: Unfinished, present: Collection[str]
) -> set[str] | None:
    """Return the steps that finish a rejected row, or None if they need what it has lost.

    A derived column that the row lacks, being new or dropped, is made again.
    """
    order = list(shaping.expressions)
    due = set(unfinished.steps).intersection(order)
    for position, step in reversed(list(enumerate(order))):
        for name in reads(shaping, step) if step in due else ():
            if name in order[:position] and (name in due or name not in present):
                due.add(name)
            elif name in unfinished.lost or (name in order[position + 1 :] and name not in due):
                return None
    return due
