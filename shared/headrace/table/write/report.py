"""What a write is about to commit, in counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from headrace.inputs.batch import Reject
from headrace.inputs.fit.fitting import Changes, Share
from headrace.inputs.values.arrays import Integers
from headrace.table.core.result import WriteResult
from headrace.table.merge.effects import count_effects


@dataclass(frozen=True)
class Report:
    """The results that a write will have, if its commit lands."""

    changes: Changes
    effects: Integers  # Of each of the changes' rows.
    version: int | None
    all_rejects: Sequence[Reject]  # Those of other shards too.

    @cached_property
    def result(self) -> WriteResult:
        changes = self.changes
        whole = self._result(Share(len(changes.rows), changes.rejects, changes.nulled_columns), 0)
        return replace(whole, filtered=changes.filtered, notices=tuple(changes.notices))

    @cached_property
    def by_batch(self) -> list[WriteResult]:
        shares = self.changes.shares
        return list(map(self._result, shares, accumulate((s.rows for s in shares), initial=0)))

    def _result(self, share: Share, start: int) -> WriteResult:
        counts = count_effects(self.effects[start : start + share.rows])
        has_written = counts["inserted"] or counts["updated"]
        return WriteResult(
            version=self.version,
            rejected=sum(reject.line is not None for reject in share.rejects),
            rejects=tuple(share.rejects),
            nulled_columns=tuple(share.nulled_columns) if has_written else (),
            **counts,  # type: ignore[arg-type]
        )
