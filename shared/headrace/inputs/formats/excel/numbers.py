"""Keeping a sheet's numbers apart from its text, which alone may be spelled in a local way."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch
from headrace.inputs.fit.shaping.columns import Part, joined, parts_of
from headrace.inputs.fit.shaping.dependencies import all_reads
from headrace.inputs.formats.csv_locale import Shown
from headrace.inputs.learned import Learned
from headrace.inputs.roles import is_among
from headrace.inputs.values.arrays import one_chunk, to_mask
from headrace.inputs.values.kinds import is_number
from headrace.inputs.values.spellings import SPELLED_NUMBER
from headrace.inputs.values.text_values import NUMBER, matches, without_null_spellings

# With decimal commas this is a thousand. No other plain number changes its meaning.
LIKE_THOUSANDS = r"-?[1-9]\d{0,2}\.\d{3}"


@dataclass(frozen=True)
class SheetSpellings:
    """What a sheet's text cells show of their spelling, and the numbers that must not follow it."""

    shown: Shown
    like_thousands: Mapping[str, pa.Array]  # By column.

    def settle(self, batch: Batch, schema: pa.Schema, learned: Learned) -> tuple[Batch, Learned]:
        batch, learned = self.shown.settle(batch, schema, learned)
        rows, shaping = batch.rows, self.shown.settings.roles.shaping
        read = all_reads(shaping)
        for position, name in enumerate(rows.column_names):
            numbers, cells = self.like_thousands.get(name), rows.column(position)
            if numbers is None:
                continue
            is_plain = to_mask(pc.is_in(cells, numbers))
            if shaping.renamed(name).lower() in read:  # An expression may want number or text.
                plain = Part(np.flatnonzero(is_plain), one_chunk(cells.filter(is_plain)))
                parts = [plain._replace(values=plain.values.cast(pa.float64()))]
                cells = joined([*parts_of(cells, ~is_plain), *parts], len(cells))
            elif self._is_numeric(name, cells, schema):
                # 1.2500 is the same number, and can be read in only one way.
                cells = pc.if_else(is_plain, pc.binary_join_element_wise(cells, "0", ""), cells)
            rows = rows.set_column(position, name, cells)
        return replace(batch, rows=rows), learned

    def _is_numeric(self, name: str, cells: pa.ChunkedArray, schema: pa.Schema) -> bool:
        roles = self.shown.settings.roles
        name = roles.shaping.renamed(name)
        if is_among(name, roles.shaping.hash):
            return False
        kinds = (*zip(schema.names, schema.types, strict=True), *roles.types.items())
        for column, kind in kinds:
            if column.lower() == name.lower() and not pa.types.is_null(kind):
                return is_number(kind)
        spelled = matches(without_null_spellings(one_chunk(cells)), f"{SPELLED_NUMBER}|{NUMBER}")
        is_key = is_among(name, roles.key)  # A key with a fraction is text.
        return not is_key and bool(pc.all(spelled).as_py())
