"""What a write is about to commit, in counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from headrace.inputs.batch import Reject
from headrace.inputs.fit.fitting import Changes, Share
from headrace.inputs.values.arrays import Integers
from headrace.table.core.result import WriteResult
from headrace.table.merge.effects import EFFECTS, REJECTED, count_effects


def count_records(changes: Changes, effects: Integers, records: slice) -> dict[str, int]:
    """A record that `where` has left out is filtered, and also deleted if it took a row away."""
    effects = effects[records]
    if changes.left_out is None:
        return count_effects(effects) | {"filtered": 0}
    left_out = changes.left_out[records] & (effects != REJECTED)
    counted = effects[~left_out | (effects == EFFECTS.index("deleted"))]
    return count_effects(counted) | {"filtered": int(left_out.sum())}


@dataclass(frozen=True)
class Report:
    """The results that a write will have, if its commit lands."""

    changes: Changes
    effects: Integers  # Of each of the changes' rows.
    version: int | None
    all_rejects: Sequence[Reject]  # Those of other stripes too.
    notices: Sequence[str] = ()  # The merge rule's, which follow those of the changes.

    @cached_property
    def result(self) -> WriteResult:
        changes = self.changes
        whole = Share(len(changes.rows), changes.rejects, changes.nulled_columns, changes.filtered)
        return replace(self._result(whole, 0), notices=(*changes.notices, *self.notices))

    @cached_property
    def by_batch(self) -> list[WriteResult]:
        shares = self.changes.shares
        return list(map(self._result, shares, accumulate((s.rows for s in shares), initial=0)))

    def _result(self, share: Share, start: int) -> WriteResult:
        counts = count_records(self.changes, self.effects, slice(start, start + share.rows))
        counts["filtered"] += share.filtered
        has_written = counts["inserted"] or counts["updated"]
        return WriteResult(
            version=self.version,
            rejected=sum(reject.line is not None for reject in share.rejects),
            rejects=tuple(share.rejects),
            nulled_columns=tuple(share.nulled_columns) if has_written else (),
            **counts,  # type: ignore[arg-type]
        )
