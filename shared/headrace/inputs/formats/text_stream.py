"""A text file's bytes, decompressed, and as UTF-8 if its encoding is not ASCII at heart."""

import codecs
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import pyarrow as pa

from headrace.inputs.batch import Batch
from headrace.inputs.formats.input_file import HEAD_BYTES, Chunk, InputFile, Offset
from headrace.inputs.values.arrays import count_of

BYTE_ORDER_MARK = codecs.BOM_UTF8
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
# Text may begin with BZh too, so the mark of the first block, or of the end, must follow.
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_MAGIC_BYTES = 10
# With more code pages to choose from, chardet misreads short files in Windows-1252.
_ENCODINGS = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
_ENCODINGS += ["cp1252"]
_SAMPLE_BYTES = 256
# Without a mark, UTF-16 shows only while its text is ASCII, so the sample repeats its beginning.
_FIRST_BYTES = 4
_CONTROLS = bytes(range(32))
WINDOWS_1252_ASSUMED = (
    "Text that is not UTF-8 was assumed to be Windows-1252; if its letters look wrong, name its "
    "encoding with --set encoding=NAME and load it again."
)

# Parses the whole records at the start of a block, given the lines before the block and whether
# the file ends with it. Returns them with the number of bytes that they took.
BlockParser = Callable[[bytes, int, bool], tuple[Batch, int]]


class TextStream:
    """The text of an input file, as a stream of bytes.

    Offsets count the bytes that it gives. After `head`, reads must only move forward.
    """

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self._compression = _compression_of(file)
        first = file.read(0, _FIRST_BYTES)
        self._is_plain = self._compression is None and self._encoding_of(first) is None
        self.notices: tuple[str, ...] = ()
        self._pieces = self._decode()
        self._buffer, self._buffer_start = bytearray(), 0

    @cached_property
    def head(self) -> bytes:
        return self._read(0, HEAD_BYTES)

    @property
    def start(self) -> Offset:
        return Offset(len(BYTE_ORDER_MARK) if self.head.startswith(BYTE_ORDER_MARK) else 0)

    def chunks(self, start: Offset, line_end: bytes, parse: BlockParser) -> Iterator[Chunk]:
        """Read on in chunks that end between records."""
        at, lines = max(start, self.start)
        chunk_bytes = self.file.settings.chunk_bytes
        while True:
            block = self._read(at, chunk_bytes)
            is_last = len(block) < chunk_bytes
            batch, used = parse(block, lines, is_last)
            # A parser may stop early, at a record that has to come alone.
            if is_last and not 0 < used < len(block):
                if block.rpartition(line_end)[2].strip():
                    last_line = lines + count_of(block, ord(line_end)) + 1
                    batch = replace(batch, unterminated_line=last_line)
                yield Chunk(batch, None)
                return
            if used == 0:
                raise self.file.unreadable(
                    f"has a record of over {chunk_bytes:,} bytes at line {lines + 1}; "
                    "shorten it, or close its quotes."
                )
            at, lines = at + used, lines + count_of(memoryview(block)[:used], ord(line_end))
            yield Chunk(batch, Offset(at, lines))

    def as_utf_8(self, content: bytes) -> bytes:
        """Convert whole records. The first byte that is not UTF-8 may come anywhere in a file."""
        try:
            if not content.isascii():
                content.decode()
        except UnicodeDecodeError as error:
            # chardet takes control characters, which may be separators, for a sign of binary data.
            sample = content[error.start :][:_SAMPLE_BYTES].translate(None, _CONTROLS)
        else:
            return content
        # One damaged byte must not garble the UTF-8 around it.
        if content.decode(errors="ignore").isascii() and _detect(b" %b " % sample) == "cp1252":
            with suppress(UnicodeDecodeError):
                self.notices = (WINDOWS_1252_ASSUMED,)
                return content.decode("cp1252").encode()
        raise self.file.unreadable(
            "is neither UTF-8 nor Windows-1252; name its encoding with --set encoding=NAME."
        )

    def _read(self, start: int, length: int) -> bytes:
        if self._is_plain:
            return self.file.read(start, length)
        while True:
            passed = min(start - self._buffer_start, len(self._buffer))
            del self._buffer[:passed]
            self._buffer_start += passed
            if len(self._buffer) >= length or (piece := next(self._pieces, None)) is None:
                return bytes(self._buffer[:length])
            self._buffer += piece

    def _encoding_of(self, first: bytes) -> str | None:
        """Return the encoding to convert the whole file from. A byte order mark wins."""
        if first.startswith(BYTE_ORDER_MARK):
            return None
        chosen = self.file.settings.options.encoding
        if first[:2].isascii() and b"\0" not in first[:2]:  # This spares most files the import.
            return chosen
        found = _detect(first[:_FIRST_BYTES] * 8)
        if found in ("utf-16", "utf-32"):
            return found
        return chosen or (None if found in ("utf-8", "cp1252") else found)

    def _decode(self) -> Iterator[bytes]:
        pieces = self._decompress()
        piece = next(pieces, b"")
        if (encoding := self._encoding_of(piece)) is None:
            yield piece
            yield from pieces
            return
        decoder = codecs.getincrementaldecoder(encoding)()
        try:
            while piece:
                yield decoder.decode(piece).encode()
                piece = next(pieces, b"")
            yield decoder.decode(b"", final=True).encode()
        except UnicodeError:
            raise self.file.unreadable(f"is not valid {encoding}; check --set encoding.") from None

    def _decompress(self) -> Iterator[bytes]:
        file = self.file
        raw = file.storage.open(file.path, file.size)
        stream = pa.CompressedInputStream(raw, self._compression) if self._compression else raw
        total = 0
        try:
            while piece := stream.read(HEAD_BYTES):
                total += len(piece)
                if self._compression:
                    file.check_expansion(total, raw.tell())
                yield piece
        except FileNotFoundError:
            raise
        except (pa.ArrowException, OSError) as error:
            file.check_memory(error)
            raise file.unreadable(
                f"is not a whole {self._compression} file; copy it again."
            ) from error


def _compression_of(file: InputFile) -> str | None:
    magic = file.read(0, _MAGIC_BYTES)
    is_cut = 0 < file.size < _MAGIC_BYTES and magic[:1] == b"B" and file.path.endswith(".bz2")
    if is_cut or _BZIP2.match(magic):
        return "bz2"
    return next((name for mark, name in _COMPRESSIONS.items() if magic.startswith(mark)), None)


def _detect(sample: bytes) -> str | None:
    import chardet

    return chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
