"""Parquet input files."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.inputs.arrays import Integers
from headrace.inputs.batch import Batch, count_from_one
from headrace.inputs.source import Chunk, InputFile, Offset


def read_parquet(file: InputFile, start: Offset) -> Iterator[Chunk]:
    try:
        yield from _read_chunks(file, start.at)
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise file.unreadable(f"is not a whole Parquet file ({cause}); copy it again.") from error


def _read_chunks(file: InputFile, start: int) -> Iterator[Chunk]:
    parquet = pq.ParquetFile(
        file.storage.open(file.path, file.size),
        pre_buffer=False,
        buffer_size=1 << 20,
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )
    groups = [parquet.metadata.row_group(n) for n in range(parquet.num_row_groups)]
    total = sum(group.num_rows for group in groups)
    if start >= total:
        yield Chunk(Batch(rows=parquet.schema_arrow.empty_table(), origin=file.origin), None)
        return
    # A dictionary hides how large a value is once decoded, so count at least 8 bytes for it.
    row_bytes = max(sum(g.total_byte_size for g in groups) // total, 8 * groups[0].num_columns, 1)
    first = at = 0
    while at + groups[first].num_rows <= start:
        first, at = first + 1, at + groups[first].num_rows
    chunk_rows = max(1, file.settings.chunk_bytes // row_bytes)
    for rows in parquet.iter_batches(chunk_rows, list(range(first, len(groups)))):
        rows.validate(full=True)
        begin, at = max(at, start), at + len(rows)
        if at > begin:
            batch = Batch(
                rows=pa.table(rows.slice(len(rows) - (at - begin))),
                origin=file.origin,
                lines_of=partial(_row_numbers, begin),
            )
            yield Chunk(batch, Offset(at) if at < total else None)
    if at < total:
        raise pa.ArrowInvalid("it holds fewer rows than its footer says")


def _row_numbers(first: int, rows: Integers) -> list[int]:
    return list(count_from_one(rows + first))
