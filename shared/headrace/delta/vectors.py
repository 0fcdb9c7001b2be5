"""Deletion vectors: the rows of a data file that no longer count."""

import array
import math
import struct
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from pyroaring import BitMap

from headrace.errors import UnsupportedTable
from headrace.storage.checksums import ChecksumMismatch
from headrace.storage.damage import damaged
from headrace.storage.storage import Storage, Uploads

# Older tables have their vectors under this prefix. Trino refuses it, so new ones have none.
FOLDER = "_dv"
INLINE_BYTES_MAX = 1024

_MAGIC = struct.pack("<I", 1681511377)
_FILE_FORMAT = b"\x01"
_ENCODED_UUID_LENGTH = 20


@dataclass(frozen=True, slots=True)
class Vector:
    """Where a deletion vector is, as the log describes it."""

    storage_type: str
    path_or_content: str
    offset: int | None
    size: int
    cardinality: int

    @classmethod
    def from_json(cls, found: Mapping[str, Any]) -> Self:
        return cls(
            found["storageType"],
            found["pathOrInlineDv"],
            found.get("offset"),
            found["sizeInBytes"],
            found["cardinality"],
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "storageType": self.storage_type,
            "pathOrInlineDv": self.path_or_content,
            **({} if self.offset is None else {"offset": self.offset}),
            "sizeInBytes": self.size,
            "cardinality": self.cardinality,
        }

    @property
    def is_inline(self) -> bool:
        return self.storage_type == "i"

    @property
    def is_portable(self) -> bool:
        """Whether it is stored as Spark stores one, which is all that Trino reads."""
        return not self.is_inline and self.path_or_content[:-_ENCODED_UUID_LENGTH] != FOLDER

    @property
    def path(self) -> str:
        """The file that holds a vector which is not inline."""
        if self.storage_type != "u":
            raise UnsupportedTable("A deletion vector has an absolute path; run OPTIMIZE on it.")
        return _decode_path(self.path_or_content)


@lru_cache(maxsize=256)  # The vectors of a commit share a file.
def _decode_path(encoded: str) -> str:
    name = uuid.UUID(bytes=decode_z85(encoded[-_ENCODED_UUID_LENGTH:]))
    return f"{encoded[:-_ENCODED_UUID_LENGTH]}/deletion_vector_{name}.bin".lstrip("/")


def to_bitmap(rows: npt.NDArray[Any]) -> BitMap:
    # Sorting first makes the whole several times quicker.
    return ascending_bitmap(np.sort(rows.astype(np.uint32, copy=False)))


def ascending_bitmap(rows: npt.NDArray[np.uint32]) -> BitMap:
    return BitMap(array.array("I", rows.tobytes()), optimize=False)


def to_rows(bitmap: BitMap) -> npt.NDArray[np.uint32]:
    return np.frombuffer(bitmap.to_array(), np.uint32)


def unmasked(mask: BitMap, rows: int) -> npt.NDArray[np.bool_]:
    """Say for each row of a file whether it still counts."""
    kept = np.ones(rows, np.bool_)
    kept[to_rows(mask)] = False
    return kept


def read_vector(storage: Storage, vector: Vector | None) -> BitMap:
    if vector is None:
        return BitMap()
    if vector.is_inline:
        return _deserialize(decode_z85(vector.path_or_content)[: vector.size])
    framed = bytes(storage.read_range(vector.path, vector.offset or 1, vector.size + 8))
    content = framed[4:-4]
    if framed != _frame(content):
        raise damaged(storage, vector.path, ChecksumMismatch())
    return _deserialize(content)


class VectorPack:
    """The vectors of one commit: together in one file, but for those that go inline."""

    def __init__(self, on_disk_now: int, on_disk_max: int | None, *, prefers_inline: bool) -> None:
        self._room = math.inf if on_disk_max is None else on_disk_max - on_disk_now
        self._inline_bytes_max = INLINE_BYTES_MAX if prefers_inline else 0
        self._name = encode_z85(uuid.uuid4().bytes)
        self._content = bytearray(_FILE_FORMAT)
        self.path: str | None = None

    def release(self, vector: Vector | None) -> None:
        """Note that the commit replaces a vector, which may leave room on disk for another."""
        self._room += vector is not None and not vector.is_inline

    def add(self, mask: BitMap, replaces: Vector | None) -> Vector:
        content = _serialize(mask)
        self.release(replaces)
        if len(content) <= self._inline_bytes_max or self._room <= 0:
            return Vector("i", encode_z85(content), None, len(content), len(mask))
        vector = Vector("u", self._name, len(self._content), len(content), len(mask))
        self._content += _frame(content)
        self._room -= 1
        self.path = self.path or vector.path
        return vector

    def write(self, storage: Storage, uploads: Uploads | None = None) -> None:
        if self.path is not None:
            storage.write(self.path, bytes(self._content), uploads)


def _frame(content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + content + struct.pack(">I", zlib.crc32(content))


def _serialize(mask: BitMap) -> bytes:
    mask.run_optimize()
    # A 64-bit bitmap is a list of 32-bit ones; no file of ours needs a second.
    return _MAGIC + struct.pack("<QI", 1, 0) + mask.serialize()


def _deserialize(content: bytes) -> BitMap:
    if content == _MAGIC + bytes(8):
        return BitMap()
    if content[:16] != _MAGIC + struct.pack("<QI", 1, 0):
        raise UnsupportedTable("A deletion vector is not in Delta's portable 32-bit format.")
    return BitMap.deserialize(content[16:])


# Z85 is the text encoding of inline vectors, and of the ids of vector files.
_ALPHABET = np.frombuffer(
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
    np.uint8,
)
_DIGITS = np.zeros(256, np.uint64)
_DIGITS[_ALPHABET] = np.arange(85)
_PLACES = 85 ** np.arange(4, -1, -1, dtype=np.uint64)


def encode_z85(content: bytes) -> str:
    """Encode bytes, padded with zeros to a multiple of four."""
    words = np.frombuffer(content + bytes(-len(content) % 4), ">u4")
    return bytes(_ALPHABET[words[:, None] // _PLACES % 85]).decode("ascii")


def decode_z85(text: str) -> bytes:
    digits = _DIGITS[np.frombuffer(text.encode("ascii"), np.uint8)].reshape(-1, 5)
    return bytes((digits @ _PLACES).astype(">u4").tobytes())
