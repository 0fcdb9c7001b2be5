"""Choosing the reader for a file, and what is done to the rows of every format alike."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from headrace.errors import InvalidUsage
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.formats.columnar_file import ARROW_FILE_MAGIC, read_arrow, read_parquet
from headrace.inputs.formats.csv_file import read_csv
from headrace.inputs.formats.delete_markers import with_dms_operations, with_marked_deletes
from headrace.inputs.formats.excel.reading import read_workbook
from headrace.inputs.formats.excel.workbook import OLD_WORKBOOK_MAGIC, is_workbook
from headrace.inputs.formats.input_file import Chunk, InputFile, Offset
from headrace.inputs.formats.json_file import read_json
from headrace.inputs.formats.path_columns import with_constants
from headrace.inputs.formats.text_stream import TextStream
from headrace.inputs.formats.zip_archive import ZIP_MAGIC, nested_archive, open_zip, read_members


def _read_text(file: InputFile, start: Offset) -> Iterator[Chunk]:
    text = TextStream(file)
    is_json = text.head[text.start.at :].lstrip().startswith((b"{", b"["))
    return (read_json if is_json else read_csv)(text, start)


_READERS: dict[str, Callable[[InputFile, Offset], Iterator[Chunk]]] = {
    "csv": lambda file, start: read_csv(TextStream(file), start),
    "jsonl": lambda file, start: read_json(TextStream(file), start),
    "parquet": read_parquet,
    "arrow": read_arrow,
    "text": _read_text,
}
_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".pq": "parquet"}
_BY_SUFFIX |= {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_BY_SUFFIX |= {".arrow": "arrow", ".arrows": "arrow", ".feather": "arrow", ".ipc": "arrow"}
_BY_MAGIC = {b"PAR1": "parquet", ARROW_FILE_MAGIC: "arrow", b"\xff\xff\xff\xff": "arrow"}
_BEGINNING = Offset()
_UNAPPLIED_DELETES = (
    "The column __deleted is stored as data; to apply its deletes, use --format debezium or "
    "--delete-when __deleted=true."
)


def read_chunks(file: InputFile, start: Offset = _BEGINNING) -> Iterator[Chunk]:
    """Yield a file's records from `start`, in at least one chunk."""
    if file.settings.mode == "patch" and file.settings.format in ("debezium", "dms"):
        raise InvalidUsage(
            f"The format {file.settings.format} says itself what each record changes, so it "
            "cannot be loaded as a patch; use the mode upsert."
        )
    if not file.storage.may_read(file.path):
        raise file.unreadable(
            "may not be read by this user; change that, then touch or --reload it."
        )
    yield from _read_file(file, start)


def _read_file(file: InputFile, start: Offset, *, is_member: bool = False) -> Iterator[Chunk]:
    magic, chosen = file.read(0, 8), file.settings.format
    if magic == OLD_WORKBOOK_MAGIC:
        raise file.unreadable(
            "is an old .xls workbook, or has a password; save it as .xlsx without one, or as CSV."
        )
    is_cut = file.path.lower().endswith((".zip", ".xlsx")) and ZIP_MAGIC[0].startswith(magic)
    if not (is_cut or magic.startswith(ZIP_MAGIC)):
        if chosen == "xlsx":
            raise file.unreadable("is not an .xlsx workbook; leave out --format.")
        return _finished(file, start, _READERS[_choose_reader(file)](file, start))
    archive = open_zip(file)
    if is_workbook(file, archive):
        if chosen not in ("auto", "xlsx"):
            raise file.unreadable(
                f"is an Excel workbook, not {chosen}; load it with --format xlsx."
            )
        return _finished(file, start, read_workbook(file, archive, start))
    if is_member:
        raise nested_archive(file)
    return read_members(file, archive, start, partial(_read_file, is_member=True))


def _finished(file: InputFile, start: Offset, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    starts_file = start == _BEGINNING
    for chunk in chunks:
        batch = replace(chunk.batch, starts_file=starts_file, modified_us=file.modified_us)
        yield Chunk(with_reading_options(batch, file), chunk.next)
        starts_file = False


def with_reading_options(batch: Batch, file: InputFile) -> Batch:
    """Add the folders' columns, and say which records patch and which delete."""
    batch = with_constants(batch, file)
    if file.settings.mode == "patch":
        unparsed = [replace(reject, operation=Operation.PATCH) for reject in batch.unparsed]
        batch = replace(batch, operation=Operation.PATCH, unparsed=unparsed)
    if file.settings.format == "dms":
        batch = with_dms_operations(batch, file)
    if condition := file.settings.options.delete_when:
        return with_marked_deletes(batch, condition, file.settings.roles.shaping)
    if file.settings.format != "debezium" and "__deleted" in batch.rows.column_names:
        return replace(batch, notices=[*batch.notices, _UNAPPLIED_DELETES])
    return batch


def _choose_reader(file: InputFile) -> str:
    if (chosen := file.settings.format) not in ("auto", "dms"):
        return "jsonl" if chosen == "debezium" else chosen
    name = file.path.lower().removesuffix(".gz").removesuffix(".zst").removesuffix(".bz2")
    by_magic = (kind for magic, kind in _BY_MAGIC.items() if file.read(0, 8).startswith(magic))
    return _BY_SUFFIX.get(PurePosixPath(name).suffix) or next(by_magic, "text")
