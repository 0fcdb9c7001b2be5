"""What running a mirror would do. Nothing is changed, in the database or in the lake."""

from typing import NamedTuple

from headrace.errors import InvalidInput, InvalidUsage
from headrace.sources.postgres.destination.table import LakeTable
from headrace.sources.postgres.session import opened
from headrace.sources.postgres.settings import Mirror


class Preview(NamedTuple):
    """A mirror's tables by their names in the cluster, with those that it would copy first."""

    tables: list[str]
    changes: dict[str, list[str]]
    warnings: list[str]
    mistakes: list[str]


def preview(mirror: Mirror) -> Preview:
    with opened(mirror) as session:
        found, tables = Preview([], {}, session.check(), []), session.read_catalog().tables
        copied = {name for name, at in session.record.tables if at} if session.record else set()
    unused = mirror.unused_patterns(tables).items()
    found.warnings.extend(f"{pattern} is left out. {reason}" for pattern, reason in unused)
    for name, table in tables.items():
        if table.left_out:
            found.warnings.append(f"{name} is left out. {table.left_out}")
            continue
        found.tables.append(mirror.served_name(name))
        try:
            stored = LakeTable.checked(mirror, table.relation, session.record)
            has_new_rules = stored.has_new_rules
        except (InvalidInput, InvalidUsage) as error:
            found.mistakes.append(f"{name}: {error}")
            continue
        found.warnings.extend(f"{name}: {edit}" for edit in stored.edits_to_make)
        if name not in copied or has_new_rules:
            found.changes[mirror.served_name(name)] = [f"copy it to {mirror.location_of(name)}"]
    return found
