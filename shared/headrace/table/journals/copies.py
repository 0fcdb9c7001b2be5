"""The journal of the copies that an unfinished change of types has made. Vacuum spares them."""

import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.delta.actions import DataFile
from headrace.options import DAY
from headrace.table.core import journal
from headrace.table.core.state import TableState
from headrace.table.core.transaction import Transaction
from headrace.table.core.view import TableView

JOURNAL = "copies"
RETENTION_SECONDS = 7 * DAY  # Then a change that nobody has finished is given up.


def read_copies(view: TableView, target: str) -> dict[str, DataFile]:
    """Return the copies that have some target types, by the paths of their originals."""
    return {original: copy for own, original, copy in all_copies(view) if own == target}


def all_copies(view: TableView) -> list[tuple[str, str, DataFile]]:
    if not (segments := view.state.segments(JOURNAL)):
        return []
    return [
        (record["target"], record["original"], DataFile.from_json(json.loads(record["add"])))
        for record in journal.read(view.storage, segments, 0).to_pylist()
    ]


def with_copies(
    transaction: Transaction, target: str, copies: Mapping[str, DataFile]
) -> TableState:
    view = transaction.view
    records = {
        journal.TIME: np.full(len(copies), view.stamp_ms()),
        "target": [target] * len(copies),
        "original": list(copies),
        "add": [json.dumps(copy.add()["add"]) for copy in copies.values()],
    }
    return transaction.with_records(view.state, JOURNAL, pa.table(records))


def without_copies(state: TableState) -> TableState:
    return replace(state, journals={n: s for n, s in state.journals.items() if n != JOURNAL})
