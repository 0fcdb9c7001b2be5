"""Making a chunk of a table's messages."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch
from headrace.inputs.truncates import truncating_batch
from headrace.inputs.values.arrays import Mask, one_chunk, to_indices
from headrace.sources.postgres.chunks import Chunk
from headrace.sources.postgres.decoding.batches import Converter, Losses
from headrace.sources.postgres.decoding.pgoutput import Run
from headrace.sources.postgres.decoding.tuples import TextRows, decode_rows
from headrace.sources.postgres.relations import Relation
from headrace.sources.postgres.server.connection import Connection
from headrace.sources.postgres.server.large_values import fetch_values
from headrace.table.core.view import TableView

_FETCHED_BYTES = 16 << 20  # For one chunk.
_FIRST_FETCHED_ROWS = 16
_GONE = (
    "The update left out the large value of {!r}, and the source no longer has the row, so this "
    "version has a null there. REPLICA IDENTITY FULL avoids that."
)


class UnknownLabel(Exception):
    """A change has an enum's label that the catalog did not have when it was last read."""


class LargeValueLost(Exception):
    """A change lacks a large value, for which the source can no longer be asked."""


class NotUtf8(Exception):
    """A change has text that a database without an encoding has let in."""


class Chunker:
    """Decodes one table's changes. It asks the source for what a stored row cannot supply."""

    def __init__(self, relation: Relation, view: TableView) -> None:
        self._relation, definition = relation, view.definition
        self._converter = Converter.of(relation, definition.roles, view.snapshot.schema)
        self._is_history = definition.merging.scd2
        # An expression needs the value itself, and a row that was left out or rejected has none.
        shaping = definition.shaping
        self._has_stored_rows = not (
            shaping.derive or shaping.where or definition.partition_by or definition.types
        )
        self._named_us = shaping.named_us  # A chunk may be committed after a later rename.
        self._fetched_rows_max = _FIRST_FETCHED_ROWS

    def chunk_of(self, run: Run, connection: Connection | None) -> tuple[Chunk, int]:
        """Return a chunk of some first changes of a run, with their number."""
        if run.messages is None:
            none, time_us = run.lsns[:0], int(run.times[0])
            batch = replace(truncating_batch(), modified_us=time_us)
            return Chunk(batch=batch, lsns=none, ordinals=none, times=none), 1
        text = self._decode(run.messages)
        if len(lacking := np.flatnonzero(self._are_lacking(text))) > self._fetched_rows_max:
            first_left = int(text.message[lacking[self._fetched_rows_max]])
            run = run[: int(run.lsns.searchsorted(run.lsns[first_left])) or first_left]
            text = self._decode(run.messages)
        self._check_labels(text.rows)
        rows, given, gone = self._completed(text, run, connection)
        rows, losses = self._converter.convert(rows)
        deletes = text.deletes if text.deletes.any() else None
        batch = Batch(rows=rows, deletes=deletes, given=given, named_us=self._named_us)
        chunk = Chunk(
            batch=batch,
            lsns=run.lsns[text.message],
            ordinals=run.ordinals[text.message],
            times=run.times[text.message],
            losses=[*gone, *losses],
        )
        return chunk, len(run)

    def _decode(self, messages: pa.Array) -> TextRows:
        names = [column.name for column in self._relation.columns]
        text = decode_rows(messages, names, self._relation.key)
        try:
            text.rows.validate(full=True)
        except pa.ArrowInvalid:
            raise NotUtf8 from None
        return text

    def _are_lacking(self, text: TextRows) -> Mask:
        is_partial: Mask = np.logical_or.reduce(
            [np.zeros_like(text.deletes), *text.unchanged.values()]
        )
        return is_partial & ~(text.is_in_place & self._has_stored_rows)

    def _check_labels(self, rows: pa.Table) -> None:
        """A label may have been added, used and renamed between two looks at the catalog."""
        for column in (column for column in self._relation.columns if column.labels):
            if not {*pc.unique(rows[column.name]).to_pylist()} <= {None, *column.labels.values()}:
                raise UnknownLabel(column.name)

    def _completed(
        self, text: TextRows, run: Run, connection: Connection | None
    ) -> tuple[pa.Table, dict[str, Mask], Losses]:
        """Return the rows, the cells that they give, and the rejects for those that are lost."""
        rows, is_lacking, losses = text.rows, self._are_lacking(text), Losses()
        given = {name: ~cells | is_lacking for name, cells in text.unchanged.items()}
        if len(lacking := np.flatnonzero(is_lacking)):
            if connection is None:
                raise LargeValueLost
            names = [name for name, cells in text.unchanged.items() if cells[lacking].any()]
            keys = rows.select(self._relation.key).take(lacking)
            xids = set(run.xids[text.message[lacking]].tolist())
            found, values = fetch_values(connection, self._relation, keys, names, xids)
            row_bytes = max(1, values.nbytes // max(len(values), 1))
            self._fetched_rows_max = max(
                1, min(_FETCHED_BYTES // row_bytes, 4 * len(lacking) + 16, 50_000)
            )
            source = np.full(len(rows), -1)
            source[lacking[found.to_numpy()]] = np.arange(len(values))
            for name in names:
                is_wanted = text.unchanged[name] & is_lacking
                fetched = one_chunk(values[name]).take(to_indices(source))
                cells = pc.if_else(is_wanted, fetched, one_chunk(rows[name]))
                rows = rows.set_column(rows.schema.get_field_index(name), name, cells)
                if self._is_history and (is_gone := is_wanted & (source < 0)).any():
                    losses += self._converter.losses(rows, name, is_gone, _GONE.format(name))
        return rows, {name: cells for name, cells in given.items() if not cells.all()}, losses
