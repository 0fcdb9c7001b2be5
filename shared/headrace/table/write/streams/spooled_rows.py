"""A long stream, read to its end and put aside, so that a write can go over it several times."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.inputs.batch import Batch, Located, Operation
from headrace.inputs.roles import Roles
from headrace.inputs.values.arrays import Integers
from headrace.table.journals.fingerprint import KeptFingerprint, fingerprint_in_chunks
from headrace.table.write.streams.spool import Spool, Ticket


class Chunk(NamedTuple):
    """Some consecutive records of a stream."""

    start: int
    rows: int
    ticket: Ticket

    @property
    def arrival(self) -> Integers:
        """Each record's place in the stream, from 0."""
        return np.arange(self.start, self.start + self.rows)


@dataclass(frozen=True, kw_only=True)
class SpooledRows:
    """The records of one write, as their source gave them. All have one operation and schema."""

    operation: Operation
    is_strict: bool
    chunks: list[Chunk]
    spool: Spool
    folder: Path  # For further spools.
    # The reason for each record that the merge rule has refused, by its place in the stream.
    refused: dict[int, str] = field(default_factory=dict)
    named_us: int | None = None  # As in `Batch`.

    def read(self, chunk: Chunk) -> pa.Table:
        return self.spool.get_table(chunk.ticket)

    def batch(self, rows: pa.Table, arrival: Integers, *, is_strict: bool = False) -> Batch:
        """Return some of the records as a batch, whose rejects count rows as the stream does."""

        def locate(some: Integers) -> Located:
            return [(row + 1, None) for row in arrival[some].tolist()]

        batch = Batch(rows=rows, operation=self.operation, is_strict=is_strict, locate=locate)
        batch = replace(batch, named_us=self.named_us)
        if self.refused:
            return replace(
                batch, refusals=np.array([*map(self.refused.get, arrival.tolist())], object)
            )
        return batch

    def whole(self) -> Batch:
        rows = pa.concat_tables(map(self.read, self.chunks))
        return Batch(rows=rows, operation=self.operation, is_strict=self.is_strict)

    def fingerprint(self, roles: Roles) -> str:
        def digest() -> str:
            with Spool(self.folder) as spool:
                chunks = map(self.read, self.chunks)
                return fingerprint_in_chunks(self.operation, chunks, spool.put, spool.get, roles)

        return self._fingerprint.under(roles.shaping, digest)

    @cached_property
    def _fingerprint(self) -> KeptFingerprint:
        return KeptFingerprint()


@contextmanager
def spooled(
    tables: Iterable[pa.Table], operation: Operation, folder: Path, *, is_strict: bool
) -> Iterator[SpooledRows]:
    """Read a stream's chunks to the end, and keep them for the block."""
    with Spool(folder) as spool:
        chunks, start = [], 0
        for rows in tables:
            chunks.append(Chunk(start, len(rows), spool.put_table(rows)))
            start += len(rows)
            del rows  # Or it would stay while the next is gathered.
        yield SpooledRows(
            operation=operation, is_strict=is_strict, chunks=chunks, spool=spool, folder=folder
        )
