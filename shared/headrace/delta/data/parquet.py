"""Writing and reading the table's data files."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap

from headrace.delta.actions import DataFile
from headrace.delta.arrow_reading import open_parquet, read_columns
from headrace.delta.data import decoded_size
from headrace.delta.data.encoding import ROW_GROUP_ROWS, encode
from headrace.delta.data.projection import Projection
from headrace.delta.partitions import folder_of
from headrace.delta.schema import nested_types
from headrace.delta.vectors import unmasked
from headrace.forking import POLARS
from headrace.storage.checksums import BlockChecker, add_block_checksums
from headrace.storage.damage import decoding
from headrace.storage.remote_file import RemoteFile, column_spans, fetching_ahead
from headrace.storage.storage import Storage, Uploads

_DECODED_BYTES = "headrace.bytes"  # A tag: what the rows take in memory.
_CHECKSUMS = "headrace.checksums"  # A tag: the summary of the file's block checksums.
_FOOTER_READ_BYTES = 64 << 10  # Arrow begins with so much of a file's end.
_READ_BYTES = 256 << 10  # Of each column at a time, where a row group is read in batches.
_JOINED_BATCHES_MAX = 64
_KEPT_DICTIONARY_BYTES_MAX = 16 << 10  # Joining larger ones costs what decoding them would.
_VIEWS = pa.string_view(), pa.binary_view()


def write_data_file(
    storage: Storage,
    name: str,
    pieces: Iterable[pa.Table],
    partition_values: Mapping[str, str | None],
    now_ms: int,
    uploads: Uploads | None = None,
    key: Collection[str] = (),
    hidden: Collection[str] = (),
) -> DataFile:
    """Write one or more pieces of rows. The columns of the `key` always get statistics."""
    encoded = encode(pieces, partition_values, key, hidden)
    checksums = add_block_checksums(encoded.content)
    content = encoded.content.getbuffer()
    path = folder_of(partition_values) + name
    storage.write(path, content, uploads)
    tags = {_DECODED_BYTES: str(encoded.decoded_bytes), _CHECKSUMS: checksums}
    values = dict(partition_values)
    return DataFile(path, values, len(content), now_ms, encoded.stats, encoded.rows, tags=tags)


def read_data_file(storage: Storage, file: DataFile, schema: pa.Schema) -> pa.Table:
    """Return all of a file's rows, masked ones too, with these columns."""
    with _open(storage, file) as opened:
        parquet, projection = opened.parquet, opened.projection(schema)
        columns = projection.columns
        if storage.is_local or not (columns and parquet.num_row_groups):
            opened.check(range(parquet.num_row_groups), columns)
            rows = read_columns(parquet, columns)
        else:
            groups = opened.ready(range(parquet.num_row_groups), columns)
            rows = pa.concat_tables(
                parquet.read_row_group(n, columns, use_threads=False) for n in groups
            )
        return projection.align(rows, range(parquet.metadata.num_rows))


def read_rows(
    storage: Storage, file: DataFile, schema: pa.Schema, positions: npt.NDArray[Any]
) -> pa.Table:
    """Return the rows at these ascending positions, decoding only the row groups that hold them."""
    with _open(storage, file) as opened:
        parquet, projection = opened.parquet, opened.projection(schema)
        columns = projection.columns
        sizes = [parquet.metadata.row_group(n).num_rows for n in range(parquet.num_row_groups)]
        starts = np.cumsum([0, *sizes])
        cuts = np.searchsorted(positions, starts)
        groups, pieces = np.flatnonzero(np.diff(cuts)).tolist(), []
        is_scattered = len(groups) > 2 and 4 * len(positions) < sum(sizes[n] for n in groups)
        is_dense = is_scattered and 3 * len(groups) > groups[-1] - groups[0]
        if is_dense and storage.is_local and columns and _suits_polars(parquet):
            span = int(starts[groups[0]]), int(starts[groups[-1] + 1])
            path = f"{storage.location}/{file.storage_path}"
            opened.check(range(groups[0], groups[-1] + 1), columns)
            if (rows := _pick_with_polars(path, columns, span, positions)) is not None:
                return projection.align(rows, positions)
        # deltalake stores text as views, which `take` does not know.
        has_views = any(kind in _VIEWS for kind in nested_types(pa.struct(parquet.schema_arrow)))
        for group in opened.ready(groups, columns):
            own = positions[cuts[group] : cuts[group + 1]]
            rows = parquet.read_row_group(group, columns, use_threads=False)
            if not columns or len(own) == len(rows):
                pieces.append(projection.align(rows, own))
            elif has_views:
                whole = projection.align(rows, range(starts[group], starts[group + 1]))
                pieces.append(whole.take(own - starts[group]))
            else:
                pieces.append(projection.align(rows.take(own - starts[group]), own))
        return pa.concat_tables(pieces or [schema.empty_table()])


def stream_rows(
    storage: Storage, file: DataFile, schema: pa.Schema, wanted: BitMap
) -> Iterator[tuple[BitMap, pa.Table]]:
    """Yield the wanted rows in order, with their positions, in pieces of a bounded decoded size.

    The schema may ask for text as dictionaries.
    """
    with _open(storage, file, buffer_size=_READ_BYTES) as opened:
        metadata, projection = opened.parquet.metadata, opened.projection(schema)
        columns = projection.columns
        wanted_coded = {field.name for field in schema if pa.types.is_dictionary(field.type)}
        coded = {stored for name, stored in projection.stored_names.items() if name in wanted_coded}
        sizes = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        starts = np.cumsum([0, *sizes]).tolist()
        groups = [n for n in range(len(sizes)) if wanted.range_cardinality(*starts[n : n + 2])]
        for group in opened.ready(groups, columns):
            start, held, held_bytes = starts[group], [], 0
            positions = BitMap()
            for batch in opened.batches(group, columns, schema, coded):
                own = wanted & BitMap(range(start, start + len(batch)))
                if own:
                    rows = projection.align(batch, range(start, start + len(batch)))
                    if len(own) < len(rows):
                        rows = rows.filter(~unmasked(own.shift(-start), len(rows)))
                    held.append(rows)
                    held_bytes += rows.get_total_buffer_size()
                    positions |= own
                start += len(batch)
                is_last = not wanted.range_cardinality(start, starts[group + 1])
                # One long text makes batches short, and each costs more than its few rows.
                is_enough = 16 * held_bytes >= decoded_size.BATCH_BYTES_MAX
                if is_last or is_enough or len(held) >= _JOINED_BATCHES_MAX:
                    yield positions, pa.concat_tables(held).combine_chunks()
                    held, held_bytes, positions = [], 0, BitMap()
                if is_last:
                    break


def dictionary_columns(storage: Storage, file: DataFile) -> set[str]:
    """Return the columns that a file of ours has in small dictionaries."""
    if decoded_bytes(file) is None:
        return set()
    with _open(storage, file) as opened:
        small = opened.small_dictionaries(0) if opened.parquet.num_row_groups else set()
        return {name for name, stored in opened.stored_names().items() if stored in small}


def decoded_bytes(file: DataFile) -> int | None:
    """Return what all of a file's rows took in memory, if Headrace wrote it."""
    tag = (file.tags or {}).get(_DECODED_BYTES) or ""
    return int(tag) if tag.isdecimal() else None


def row_bytes(storage: Storage, file: DataFile) -> float:
    """Return about what a row takes in memory, which its stored size does not tell."""
    if file.rows and (decoded := decoded_bytes(file)) is not None:
        return decoded / file.rows
    with _open(storage, file) as opened:
        parquet = opened.parquet
        if not (groups := list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))):
            return 0
        stored = sum(group.total_byte_size for group in groups) / max(parquet.metadata.num_rows, 1)
        opened.check([0], None)
        first = next(parquet.iter_batches(decoded_size.PROBED_ROWS, [0], use_threads=False), None)
        return float(max(stored, first.nbytes / len(first) if first else 0))


def check_data_file(storage: Storage, file: DataFile) -> None:
    """Raise if a file fails the checksums that Headrace gave it. Nothing is decoded."""
    with _open(storage, file) as opened:
        opened.check(range(opened.parquet.num_row_groups), None)


def has_columns(storage: Storage, file: DataFile, names: Sequence[str]) -> bool:
    """Say whether a file holds any of some columns. It may be older than they are."""
    with _open(storage, file) as opened:
        return not set(names).isdisjoint(opened.stored_names())


def count_rows(storage: Storage, file: DataFile) -> int:
    if file.rows is not None:
        return file.rows
    with _open(storage, file) as opened:
        return int(opened.parquet.metadata.num_rows)


class _OpenFile:
    """A data file. Decode only the row groups and columns that `ready` or `check` has passed."""

    def __init__(self, storage: Storage, file: DataFile, buffer_size: int) -> None:
        self._file = file
        self._source = source = storage.open(file.storage_path, file.size)
        self._checker = None
        if summary := (file.tags or {}).get(_CHECKSUMS):
            if isinstance(source, RemoteFile):
                start = min(BlockChecker.tail_start(summary), file.size - _FOOTER_READ_BYTES)
                source.reader.fetch([(start, file.size)])
            self._checker = BlockChecker(source, summary, file.size)
        self._options = {"page_checksum_verification": not summary, "buffer_size": buffer_size}
        self.parquet = open_parquet(source, **self._options)
        self._with_dictionaries: dict[tuple[int, ...] | None, pq.ParquetFile] = {}

    def projection(self, schema: pa.Schema) -> Projection:
        return Projection(self._file, self.parquet.schema_arrow, schema)

    def stored_names(self) -> Mapping[str, str]:
        """Return its name for each column that it holds, by the name that its table has."""
        if mapping := self._file.mapping:
            return self.projection(mapping.schema).stored_names
        return {name: name for name in self.parquet.schema_arrow.names}

    def ready(self, groups: Sequence[int], columns: Sequence[str]) -> Iterator[int]:
        """Yield row groups whose columns are fetched and checked."""
        widen = self._checker.whole_blocks if self._checker else lambda span: span
        for group in fetching_ahead(self._source, self.parquet, groups, columns, widen):
            self.check([group], columns)
            yield group

    def check(self, groups: Sequence[int], columns: Sequence[str] | None) -> None:
        if self._checker is not None:
            metadata = map(self.parquet.metadata.row_group, groups)
            self._checker.check(span for group in metadata for span in column_spans(group, columns))

    def batches(
        self, group: int, columns: Sequence[str], schema: pa.Schema, coded: set[str]
    ) -> Iterator[pa.Table]:
        """Decode a row group in batches that stay small when they are given this schema.

        The columns that are `coded` are wanted as dictionaries.
        """
        file, bytes_max = self._file, decoded_size.BATCH_BYTES_MAX
        size: float = decoded_size.null_row_bytes(schema) + 1
        size += sum(len(text or "") for text in file.partition_values.values())
        if (decoded := decoded_bytes(file)) is None or decoded > bytes_max:
            size += decoded_size.row_bytes_max(self.parquet, self._as_dictionaries, group, columns)
        rows = max(1, min(ROW_GROUP_ROWS, int(bytes_max / size)))
        if kept := coded and coded & self.small_dictionaries(group):
            paths = enumerate(self.parquet.reader.column_paths)
            parquet = self._as_dictionaries(tuple(n for n, path in paths if path[0] in kept))
        else:
            parquet = self.parquet
        for batch in parquet.iter_batches(rows, [group], columns, use_threads=False):
            yield pa.Table.from_batches([batch])

    def small_dictionaries(self, group: int) -> set[str]:
        """Return the text columns that a row group has in small dictionaries."""
        metadata, names = self.parquet.metadata.row_group(group), set()
        for leaf, path in enumerate(self.parquet.reader.column_paths):
            chunk = metadata.column(leaf)
            if len(path) > 1 or chunk.physical_type != "BYTE_ARRAY":
                continue
            # Beside such a dictionary, values take under 2 bytes each, unless they gave up on it.
            size_max = _KEPT_DICTIONARY_BYTES_MAX + 2 * chunk.num_values
            if chunk.has_dictionary_page and chunk.total_uncompressed_size <= size_max:
                is_small = (
                    chunk.data_page_offset - chunk.dictionary_page_offset
                    <= _KEPT_DICTIONARY_BYTES_MAX
                )
                if is_small and not any("DELTA" in each for each in chunk.encodings):
                    names.add(path[0])
        return names

    def _as_dictionaries(self, leaves: tuple[int, ...] | None = None) -> pq.ParquetFile:
        if leaves not in self._with_dictionaries:
            metadata = self.parquet.metadata
            self._with_dictionaries[leaves] = open_parquet(
                self._source,
                metadata=metadata,
                read_dictionary=leaves or range(metadata.num_columns),
                **self._options,
            )
        return self._with_dictionaries[leaves]


@contextmanager
def _open(storage: Storage, file: DataFile, buffer_size: int = 0) -> Iterator[_OpenFile]:
    with decoding(storage, file.storage_path):
        yield _OpenFile(storage, file, buffer_size)


def _suits_polars(parquet: pq.ParquetFile) -> bool:
    """It has no maps, changes far-off INT96 times, and passes over Spark's page checksums."""
    return not (
        any(column.physical_type == "INT96" for column in parquet.schema)
        or any(map(pa.types.is_nested, parquet.schema_arrow.types))
        or (parquet.metadata.created_by or "").startswith("parquet-mr")
    )


def _pick_with_polars(
    path: str, columns: Sequence[str], span: tuple[int, int], positions: npt.NDArray[Any]
) -> pa.Table | None:
    """It decodes only the wanted cells, in under half of Arrow's time. Errors are left to Arrow."""
    POLARS.check()
    import polars

    number, wanted = "\0row", polars.Series(positions, dtype=polars.UInt32).implode()
    with suppress(polars.exceptions.PolarsError, OSError):
        rows = polars.scan_parquet(path, row_index_name=number, glob=False, hive_partitioning=False)
        rows = rows.slice(span[0], span[1] - span[0]).filter(polars.col(number).is_in(wanted))
        picked = rows.select(polars.selectors.by_name(columns)).collect()
        if picked.shape == (len(positions), len(columns)):
            return picked.to_arrow()
    return None
