"""Parquet input files."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from headrace.delta.arrow_reading import open_parquet
from headrace.inputs.arrays import Integers
from headrace.inputs.batch import Batch, count_from_one
from headrace.inputs.source import Chunk, InputFile, Offset

_STEP_ROWS_MAX = 4096


def read_parquet(file: InputFile, start: Offset) -> Iterator[Chunk]:
    try:
        yield from _read_chunks(file, start.at)
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise file.unreadable(f"is not a whole Parquet file ({cause}); copy it again.") from error


def _read_chunks(file: InputFile, start: int) -> Iterator[Chunk]:
    parquet = open_parquet(
        file.storage.open(file.path, file.size),
        buffer_size=1 << 20,
        page_checksum_verification=True,
    )
    groups = [parquet.metadata.row_group(n) for n in range(parquet.num_row_groups)]
    total = sum(group.num_rows for group in groups)
    if start >= total:
        yield Chunk(Batch(rows=parquet.schema_arrow.empty_table(), origin=file.origin), None)
        return
    first = at = 0
    while at + groups[first].num_rows <= start:
        first, at = first + 1, at + groups[first].num_rows
    # A dictionary hides how large a value is once decoded, so decode in small steps and measure.
    row_bytes = max(sum(group.total_byte_size for group in groups) // total, 1)
    step_rows = max(1, min(_STEP_ROWS_MAX, file.settings.chunk_bytes // row_bytes))
    held: list[pa.RecordBatch] = []
    size = 0
    for rows in parquet.iter_batches(step_rows, list(range(first, len(groups))), use_threads=False):
        rows.validate(full=True)
        at += len(rows)
        if at > start:
            held.append(rows.slice(max(0, len(rows) - (at - start))))
            size += rows.get_total_buffer_size()
        if held and (size >= file.settings.chunk_bytes or at == total):
            table = pa.Table.from_batches(held)
            batch = Batch(
                rows=table, origin=file.origin, lines_of=partial(_row_numbers, at - len(table))
            )
            held, size = [], 0
            yield Chunk(batch, Offset(at) if at < total else None)
    if at < total:
        raise pa.ArrowInvalid("it holds fewer rows than its footer says")


def _row_numbers(first: int, rows: Integers) -> list[int]:
    return list(count_from_one(rows + first))
