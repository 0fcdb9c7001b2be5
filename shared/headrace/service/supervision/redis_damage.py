"""Finding damage in the embedded Redis's files, and setting it aside.

The files themselves are the evidence. A server's log is none: Redis says "bad file format" of
Valkey's sound snapshot, and one message stands for both a short file and a lack of memory.
"""

import io
import os
import re
import secrets
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

_MANIFEST = "appendonly.aof.manifest"
_MANIFEST_LINE = re.compile(rb"file (appendonly\.aof[\w.]*) seq \d+ type ([bhi])( [ -~]*)?\n")
_LENGTH = re.compile(rb"([*$])(\d+)\r\n")
_COMMAND_NAME = re.compile(rb"[A-Za-z][\w.-]*")
_CRC64_POLYNOMIAL = 0x95AC9329AC4BC9B5  # Jones's, reflected.


@dataclass(frozen=True)
class Damage:
    """The first of Redis's files that is missing or cannot be loaded whole."""

    file: Path
    sound_bytes: int | None = None  # If all that comes before this byte can be kept.


def find_damage(data: Path) -> Damage | None:
    """A file that cannot be read raises `OSError`, which proves nothing about its content."""
    if not (data / _MANIFEST).exists():
        return None
    with (data / _MANIFEST).open("rb") as manifest:
        lines = [_MANIFEST_LINE.fullmatch(line) for line in manifest if not line.startswith(b"#")]
    if not (lines and all(lines)):
        return Damage(data / _MANIFEST)
    files = [data / line[1].decode() for line in lines if line and line[2] != b"h"]
    for path in files:
        if not path.exists():
            return Damage(path)
        with path.open("rb") as file:
            if path.suffix == ".rdb":
                if not _has_its_checksum(file):
                    return Damage(path)
            elif (sound := _end_of_commands(file)) < path.stat().st_size:
                return Damage(path, sound if path == files[-1] else None)
    return None


def set_aside(damage: Damage) -> Path:
    """Keep the data as it is in a new folder, and leave the server what is sound."""
    data = damage.file.parent
    aside = data.with_name(f"damaged-{secrets.token_hex(4)}")
    if damage.sound_bytes is None:
        return data.rename(aside)
    try:
        shutil.copytree(data, aside)
    except OSError:
        shutil.rmtree(aside, ignore_errors=True)
        raise
    os.truncate(damage.file, damage.sound_bytes)
    return aside


def _end_of_commands(file: BinaryIO) -> int:
    """Return where the whole commands end. The server drops an unfinished transaction itself."""
    size, end = os.fstat(file.fileno()).st_size, 0

    def length(kind: bytes) -> int | None:
        found = _LENGTH.fullmatch(file.readline(32))
        return int(found[2]) if found and found[1] == kind and int(found[2]) < size else None

    while arguments := length(b"*"):
        for number in range(arguments):
            if (width := length(b"$")) is None:
                return end
            if number:
                file.seek(width, io.SEEK_CUR)
            elif not _COMMAND_NAME.fullmatch(file.read(width)):
                return end
            if file.read(2) != b"\r\n":
                return end
        end = file.tell()
    return end


def _has_its_checksum(file: BinaryIO) -> bool:
    """Every server's snapshot ends with its CRC, so the CRC of the whole is zero, as of zeros."""
    head = file.read(5)
    return any(head) and crc64(chain([head], iter(partial(file.read, 1 << 20), b""))) == 0


def crc64(blocks: Iterable[bytes]) -> int:
    table, crc = list(range(256)), 0
    for _ in range(8):
        table = [value >> 1 ^ (_CRC64_POLYNOMIAL if value & 1 else 0) for value in table]
    for byte in chain.from_iterable(blocks):
        crc = table[crc & 0xFF ^ byte] ^ crc >> 8
    return crc
