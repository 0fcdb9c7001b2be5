"""Zip archives, which hold either input files or the parts of one workbook."""

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import PurePosixPath
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import pyarrow as pa

from headrace.inputs.batch import Batch, Notation
from headrace.inputs.fit.shaping.dependencies import key_inputs
from headrace.inputs.fit.shaping.steps import check_names
from headrace.inputs.formats.dms_files import is_full_load
from headrace.inputs.formats.input_file import HEAD_BYTES, Chunk, InputFile, Offset
from headrace.inputs.roles import Roles, is_among
from headrace.storage.spool import Spool

# The beginning of a member, or the end of an archive that has none.
ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_BEFORE_MEMBER = "//"  # No file of a landing folder has this in its path.
_IGNORED = re.compile(
    r"(^|/)(\.(?!\.?/)|~\$|__MACOSX/|(Thumbs\.db|desktop\.ini)$)|/$", re.IGNORECASE
)
_DAMAGE = (BadZipFile, zlib.error, struct.error, pa.ArrowException, EOFError, OSError, ValueError)
_ENCRYPTED = 1
_SMALL_MEMBERS_MAX = 8


def file_of(origin: str) -> str:
    """Return the path of the landed file that a reject comes from, even if that is an archive."""
    return origin.partition(_BEFORE_MEMBER)[0]


def open_zip(file: InputFile) -> ZipFile:
    """Return an archive whose members can all be read, and are within the limits together."""
    with reporting_damage(file):
        archive = ZipFile(file.storage.open(file.path, file.size))
        members = archive.infolist()
        # Where an archive is cut off, the index of a workbook inside it may pass for its own.
        if min((member.header_offset for member in members), default=0):
            raise BadZipFile
    if any(member.flag_bits & _ENCRYPTED for member in members):
        raise file.unreadable("is encrypted; unpack it, or zip it again without a password.")
    # Python unpacks the other methods without a bound on memory, or not at all.
    if any(member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for member in members):
        raise file.unreadable("is not compressed with Deflate; unpack it, or zip it again.")
    # `ZipFile` stops at a member's stated size, and its checksum fails if there was more.
    content_bytes = sum(member.file_size for member in members)
    file.check_expansion(content_bytes, file.size, "unpack it, or save a workbook as CSV")
    return archive


@contextmanager
def reporting_damage(file: InputFile) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except (*_DAMAGE, NotImplementedError) as error:
        file.check_memory(error)
        raise file.unreadable("is cut off or damaged; copy it again.") from error


def read_members(
    file: InputFile,
    archive: ZipFile,
    start: Offset,
    read: Callable[[InputFile, Offset], Iterator[Chunk]],
) -> Iterator[Chunk]:
    """Read each member as a file of its own, in the order of their names."""
    members = [member for member in archive.infolist() if not _IGNORED.search(_name(member))]
    is_dms = file.settings.format == "dms"
    members.sort(key=lambda member: (is_dms and not is_full_load(_name(member)), _name(member)))
    if not members:
        raise file.unreadable("holds no file that is not hidden; zip it again.")
    for member in members:
        if _name(member).lower().endswith(".zip"):
            raise nested_archive(replace(file, origin=_origin(file, member)))
    packed = sum(member.compress_size for member in members)
    first, within = start.split()
    for member in members if file.settings.mode == "sync" else ():
        name, origin = _name(member), _origin(file, member)
        if "/_" not in f"/{name}":  # Such as _SUCCESS, which is no part.
            replace(file, path=name, size=member.file_size, origin=origin).check_is_not_empty()
    for member in _possible_strays(members) if start == Offset() else ():
        with _unpacked(file, archive, member, packed) as unpacked:
            for chunk in islice(read(unpacked, within), 1):
                _check_has_key(chunk.batch, file.settings.roles)
    for number, member in enumerate(members[first:], first):
        after = Offset().in_member(number + 1) if number + 1 < len(members) else None
        with _unpacked(file, archive, member, packed) as unpacked:
            for chunk in read(unpacked, within):
                yield Chunk(chunk.batch, chunk.next.in_member(number) if chunk.next else after)
        within = Offset()


def _possible_strays(members: list[ZipInfo]) -> list[ZipInfo]:
    """A file such as a readme must refuse the archive before any of its rows is written."""
    by_size = sorted(members, key=lambda member: member.file_size)
    small = [m for m in by_size[:_SMALL_MEMBERS_MAX] if m.file_size <= HEAD_BYTES]
    return [m for m in members[1:] if m in small or _suffix(m) != _suffix(by_size[-1])]


def _check_has_key(batch: Batch, roles: Roles) -> None:
    """Records, unlike a header, may leave out some of what the key is made from."""
    names = [roles.shaping.renamed(name) for name in batch.rows.column_names]
    roots = [name.partition(".")[0] for name in key_inputs(roles)]
    has_some = any(is_among(name, [*roles.key, *roots]) for name in names)
    if names and (batch.notation is Notation.CSV or (len(batch.rows) and not has_some)):
        check_names(batch, roles)


@contextmanager
def _unpacked(
    file: InputFile, archive: ZipFile, member: ZipInfo, packed_bytes: int
) -> Iterator[InputFile]:
    """Unpacking a member first lets its checksum fail before any of its rows is written."""
    origin = _origin(file, member)
    spool = Spool(_pieces(replace(file, origin=origin), archive, member), origin)
    # It may be compressed once more, and the archive's limit is for all of them together.
    share = file.content_bytes_max(file.size) * member.compress_size // max(packed_bytes, 1)
    try:
        yield replace(
            file,
            storage=spool,
            path=_name(member),
            size=spool.size,
            origin=origin,
            share_bytes=share,
        )
    finally:
        spool.close()


def nested_archive(member: InputFile) -> Exception:
    return member.unreadable("is an archive inside an archive; unpack the outer one.")


def _pieces(file: InputFile, archive: ZipFile, member: ZipInfo) -> Iterator[bytes]:
    with reporting_damage(file), archive.open(member) as content:
        yield from iter(partial(content.read, HEAD_BYTES), b"")


def _name(member: ZipInfo) -> str:
    return member.filename.replace("\\", "/")


def _suffix(member: ZipInfo) -> str:
    return PurePosixPath(_name(member)).suffix.lower()


def _origin(file: InputFile, member: ZipInfo) -> str:
    name = _name(member)
    return file.origin + _BEFORE_MEMBER + (name if name.isprintable() else ascii(name))
