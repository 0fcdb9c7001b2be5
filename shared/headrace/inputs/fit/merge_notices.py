"""Notices about input that does not have the columns which its table's merge rule names."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from headrace.errors import did_you_mean
from headrace.inputs.roles import Roles, is_among
from headrace.inputs.values.arrays import Mask, to_mask


def merge_notices(
    rows: pa.Table, is_row: Mask, given: Sequence[str], roles: Roles
) -> Iterator[str]:
    """Yield the notices. They are not errors, because later input may bring a missing column.

    `rows` has the table's columns, and `given` names the input's. `is_row` marks the good records
    that are not deletes.
    """
    if not is_row.any():
        return
    merging, groups = roles.merging, roles.merging.sequence_groups
    stored = {name.lower(): name for name in rows.column_names}
    known = {*stored, *map(str.lower, given)}
    named = [*roles.key, *roles.sequence, *merging.aggregate, *merging.scd2_ignore, *groups]
    taken = {name.lower() for names in (named, *groups.values()) for name in names}

    def unknown(names: Sequence[str], purpose: str) -> Iterator[str]:
        for name in (name for name in names if name.lower() not in known):
            fix = did_you_mean(name, (each for each in given if each.lower() not in taken))
            yield f"The input has no column {name!r} {purpose}; {fix or 'check its spelling.'}"

    def has_value(name: str) -> Mask:
        own = stored.get(name.lower())
        return is_row & (to_mask(rows[own].is_valid()) if own else False)

    yield from unknown(list(merging.aggregate), "to aggregate")
    yield from unknown(merging.scd2_ignore, "for the history to ignore")
    for sequence, columns in groups.items():
        # A group of which the input has nothing is another feed's.
        if (has_sequence := has_value(sequence)).any():
            yield from unknown(columns, f"for the sequence group of {sequence!r}")
        lacks = is_row & ~has_sequence
        # An expression may make a value of the other feed's nulls.
        sent = (name for name in columns if not is_among(name, roles.shaping.derive))
        if lacks.any() and any((lacks & has_value(name)).any() for name in sent):
            yield from unknown([sequence], "to order its sequence group")
            yield (
                f"Some records have values for the sequence group of {sequence!r}, but none for "
                f"{sequence!r} itself, so those values are not written."
            )
