"""Keeping hashed and dropped values out of a batch's rejects."""

import json
from dataclasses import replace
from decimal import Decimal

import numpy as np

from headrace.inputs.batch import Batch, Reject
from headrace.inputs.shaping import Shaping
from headrace.inputs.values.json_values import to_json


def without_secret_text(batch: Batch, shaping: Shaping) -> Batch:
    """A shaped row's reject then shows its cells. One that a reader made shows only its line.

    Where a secret stands in a line that is ragged, or in an event, cannot be told for sure.
    """
    if not shaping.secrets:
        return batch
    locate, if_stale = batch.locate, batch.if_stale
    if if_stale is not None:
        if_stale, rows = if_stale.copy(), np.flatnonzero(if_stale.astype(np.bool_))
        if_stale[rows] = [_withheld(reject, shaping) for reject in if_stale[rows]]
    return replace(
        batch,
        locate=lambda rows: [(line, None) for line, _ in locate(rows)],
        unparsed=[_withheld(reject, shaping) for reject in batch.unparsed],
        if_stale=if_stale,
    )


def _withheld(reject: Reject, shaping: Shaping) -> Reject:
    if reject.line is not None or not reject.record:
        return replace(reject, record="")
    # A refused push is kept as its rows in JSON lines, and there is no file to look them up in.
    secrets, lines = shaping.secrets, []
    try:
        for line in reject.record.split("\n"):
            cells = json.loads(line, parse_float=Decimal).items()
            hidden = {name.partition(".")[0] for name in secrets} | secrets
            lines.append({n: c for n, c in cells if shaping.renamed(n).lower() not in hidden})
    except (ValueError, AttributeError):
        lines = []
    return replace(reject, record="\n".join(map(to_json, lines)))
