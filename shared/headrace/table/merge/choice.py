"""Which rule merges a write. A new rule is registered here, and nowhere else."""

from headrace.delta.constraints import Constraints
from headrace.table.core.definition import Definition
from headrace.table.merge.combine.rule import Combine
from headrace.table.merge.history.rule import History
from headrace.table.merge.keyed import KeyedChanges
from headrace.table.merge.patch import Patch
from headrace.table.merge.protocol import MergeRule
from headrace.table.merge.replace import Replace


def choose_rule(
    definition: Definition, constraints: Constraints, changes: KeyedChanges, now_us: int = 0
) -> MergeRule:
    """Return the rule that the table's definition and the shape of the records call for.

    Where the records decide, the rules must agree on whatever both could merge, or batch
    boundaries would change the rows. `Patch` treats whole rows just as `Replace` does.
    """
    if definition.merging.scd2:
        return History(definition, constraints, now_us)
    if definition.merging.combines:
        return Combine(definition, constraints)
    return Patch(constraints) if changes.given else Replace()
