"""The digests of a table's data files, kept on local disk from one sync to the next.

A data file never changes, so a sync reads only those that are new since the last. It is a cache:
any of its files may be deleted or damaged at any time.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from headrace.delta.actions import DataFile
from headrace.inputs.values.arrays import Mask
from headrace.storage.cache_files import is_abandoned, unfinished_file
from headrace.table.core.keys.hashing import Words
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import table_folder
from headrace.table.sync.digests import digest_rows
from headrace.table.sync.hints import KeyTags

_FORMAT = "v1"  # Raise it when digests or tags are made differently.
_SUFFIX = ".digests"
_ROWS_MIN = 4096  # Fewer are soon compacted, and quick to read again.
_ROW_BYTES = 13
_CHECKSUM_BYTES = 8


class Span(NamedTuple):
    """Some consecutive rows of a file."""

    file: DataFile
    rows: range


class Digested(NamedTuple):
    """What a comparison needs of each row of a span, whether it is masked or not."""

    digests: Words
    tags: KeyTags
    is_open: Mask  # False for a version that a history has ended.


class DigestCache:
    """The digests of one table's rows in one schema."""

    def __init__(self, view: TableView, cache_dir: Path, schema: pa.Schema, seed: int) -> None:
        self._folder = table_folder(cache_dir, view) / "digests"
        # Polars may hash otherwise in another release, or on another processor.
        sample = digest_rows(pa.table({"number": [1, None], "text": ["a", None]}), seed)
        self._basis = _FORMAT.encode() + sample.tobytes() + schema.serialize().to_pybytes()

    def get(self, span: Span) -> Digested | None:
        path, count = self._path(span), len(span.rows)
        try:
            content = path.read_bytes() if count >= _ROWS_MIN else b""
        except OSError:
            return None
        rows = memoryview(content)[:-_CHECKSUM_BYTES]
        if len(rows) != _ROW_BYTES * count or _checksum(path, rows) != content[len(rows) :]:
            return None
        return Digested(
            np.frombuffer(rows, np.uint64, count),
            np.frombuffer(rows, np.uint32, count, 8 * count),
            np.frombuffer(rows, np.bool_, count, 12 * count),
        )

    def put(self, span: Span, digested: Digested) -> None:
        """If the disk fails, the next sync reads the rows again."""
        if len(span.rows) < _ROWS_MIN:
            return
        path, rows = self._path(span), b"".join(array.data for array in digested)
        with suppress(OSError), unfinished_file(self._folder) as unfinished:
            with unfinished.open("wb") as file:
                file.writelines([rows, _checksum(path, rows)])
            unfinished.replace(path)

    def keep_only(self, spans: Collection[Span]) -> None:
        wanted = set(map(self._path, spans))
        for path in self._folder.glob("*"):
            with suppress(OSError):
                if path not in wanted and (path.suffix == _SUFFIX or is_abandoned(path)):
                    path.unlink()

    def _path(self, span: Span) -> Path:
        identity = ascii((span.file.path, span.file.size, span.rows)).encode()
        return self._folder / (xxhash.xxh3_128_hexdigest(self._basis + identity) + _SUFFIX)


def _checksum(path: Path, rows: bytes | memoryview) -> bytes:
    """The name counts too, so that one span's digests never pass for another's."""
    return xxhash.xxh3_64_digest(rows, xxhash.xxh3_64_intdigest(path.name.encode()))
