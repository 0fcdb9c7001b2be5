"""Parquet and Arrow input files. An offset in them is a row."""

from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa

from headrace.delta.arrow_reading import open_parquet
from headrace.errors import first_line
from headrace.inputs.batch import Batch, Located, count_from_one
from headrace.inputs.formats.input_file import Chunk, InputFile, Offset
from headrace.inputs.formats.json_records import DEPTH_MAX
from headrace.inputs.roles import check_column_count
from headrace.inputs.values.arrays import Integers
from headrace.storage.remote_file import fetching_ahead

ARROW_FILE_MAGIC = b"ARROW1"
_STEP_ROWS_MAX = 16384

# Given the first row that is wanted: the schema, and the batches from some row that is no later.
OpenedFile = tuple[pa.Schema, int, Iterator[pa.RecordBatch]]


def read_parquet(file: InputFile, start: Offset) -> Iterator[Chunk]:
    return _read(file, start.at, "Parquet", _open_parquet)


def read_arrow(file: InputFile, start: Offset) -> Iterator[Chunk]:
    return _read(file, start.at, "Arrow", _open_arrow)


def _read(
    file: InputFile, start: int, kind: str, open_at: Callable[[InputFile, int], OpenedFile]
) -> Iterator[Chunk]:
    def chunk(*, is_last: bool) -> Chunk:
        table = pa.Table.from_batches(held, schema)
        batch = Batch(rows=table, origin=file.origin, locate=partial(_row_numbers, at - len(table)))
        return Chunk(batch, None if is_last else Offset(at))

    try:
        schema, at, batches = open_at(file, start)
        check_column_count(len(schema), file.origin)
        if any(_nests_deeper(column.type, DEPTH_MAX) for column in schema):
            raise file.unreadable(f"nests deeper than {DEPTH_MAX} levels; flatten it.")
        held: list[pa.RecordBatch] = []
        size = 0
        for rows in batches:
            if size >= file.settings.chunk_bytes:
                yield chunk(is_last=False)
                held, size = [], 0
            rows.validate(full=True)
            at += len(rows)
            if at > start:
                held.append(rows.slice(max(0, len(rows) - (at - start))))
                size += rows.get_total_buffer_size()
        yield chunk(is_last=True)
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError, MemoryError) as error:
        file.check_memory(error)
        cause = first_line(error).partition(". ")[0]
        raise file.unreadable(f"is not a whole {kind} file ({cause}); copy it again.") from error


def _open_parquet(file: InputFile, start: int) -> OpenedFile:
    source = file.storage.open(file.path, file.size)
    parquet = open_parquet(source, buffer_size=1 << 20, page_checksum_verification=True)
    groups = [parquet.metadata.row_group(n) for n in range(parquet.num_row_groups)]
    total = sum(group.num_rows for group in groups)
    first = at = 0
    while first < len(groups) and at + groups[first].num_rows <= start:
        first, at = first + 1, at + groups[first].num_rows
    row_bytes = max(sum(group.total_byte_size for group in groups) // max(total, 1), 1)
    step_rows_max = min(_STEP_ROWS_MAX, file.settings.chunk_bytes // row_bytes)

    def batches() -> Iterator[pa.RecordBatch]:
        owed, step_rows = total - at, 1
        for group in fetching_ahead(source, parquet, range(first, len(groups))):
            for rows in parquet.iter_batches(step_rows, [group], use_threads=False):
                owed -= len(rows)
                # A dictionary hides how large its values are, so each step's size sets the next.
                fitting = len(rows) * file.settings.chunk_bytes // max(rows.nbytes, 1)
                step_rows = max(1, min(step_rows_max, 64 * step_rows, fitting))
                parquet.reader.set_batch_size(step_rows)
                yield rows
        if owed > 0:
            raise pa.ArrowInvalid("it holds fewer rows than its footer says")

    return parquet.schema_arrow, at, batches()


def _open_arrow(file: InputFile, start: int) -> OpenedFile:
    source = file.storage.open(file.path, file.size)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if file.read(0, len(ARROW_FILE_MAGIC)) != ARROW_FILE_MAGIC:
        stream = pa.ipc.open_stream(source, options=options)
        return stream.schema, 0, iter(stream)
    reader = pa.ipc.open_file(source, options=options)
    return reader.schema, 0, map(reader.get_batch, range(reader.num_record_batches))


def _nests_deeper(kind: pa.DataType, levels: int) -> bool:
    members = (kind.field(position).type for position in range(kind.num_fields))
    return levels == 0 or any(_nests_deeper(member, levels - 1) for member in members)


def _row_numbers(first: int, rows: Integers) -> Located:
    return count_from_one(rows + first)
