"""What a commit says of itself in `commitInfo`: where its rows came from, and what they did.

The names and the types are Spark's where it has them, so that `DESCRIBE HISTORY` shows them.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

from headrace.table.core.result import WriteResult, counts_of

INPUTS_MAX = 1000  # A commit names so many, and counts the rest.
# For each new file, runs of its rows: the number of their input or -1, and how many they are.
ROW_INPUTS = "headraceRowInputs"
METRICS = {
    "inserted": "numTargetRowsInserted",
    "updated": "numTargetRowsUpdated",
    "deleted": "numTargetRowsDeleted",
    "stale": "numSourceRowsStale",
    "absent": "numSourceRowsAbsent",
    "rejected": "numSourceRowsRejected",
    "filtered": "numSourceRowsFiltered",
}


@dataclass(frozen=True)
class Provenance:
    """A commit's source, and the files, pushes or offsets of it that the commit took."""

    source: str = "library"
    inputs: tuple[str, ...] = ()
    by_batch: tuple[str, ...] = ()  # The input of each batch of the write, if each has only one.

    @classmethod
    def of(cls, source: str, inputs: Iterable[str]) -> Self:
        return cls(source, tuple(filter(None, dict.fromkeys(inputs))))

    @classmethod
    def of_batches(cls, source: str, inputs: Iterable[str]) -> Self:
        return replace(cls.of(source, by_batch := tuple(inputs)), by_batch=by_batch)

    def details(self, result: WriteResult, **parameters: str) -> dict[str, Any]:
        """Return the members of `commitInfo`, for a commit that has this result."""
        parameters["source"] = self.source
        if self.inputs:
            parameters["inputs"] = json.dumps(list(islice(self.inputs, INPUTS_MAX)))
            parameters["numInputs"] = str(len(self.inputs))
        counts = counts_of(result)
        return {
            "operationParameters": _readable(parameters),
            "operationMetrics": {
                metric: str(counts[name]) for name, metric in METRICS.items() if name in counts
            },
        }


def _readable(parameters: Mapping[str, str]) -> dict[str, str]:
    """deltalake refuses a log that has half of a surrogate pair, as a path may."""
    return {
        name: text.encode(errors="backslashreplace").decode() for name, text in parameters.items()
    }
