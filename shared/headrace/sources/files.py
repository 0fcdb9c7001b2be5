"""Files that are named one by one, as a source. It stores no position, so each load is new."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from headrace.errors import InvalidInput, InvalidUsage, UnreadableFile
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.fit.conform import check_batches
from headrace.inputs.formats.dms_files import is_full_load
from headrace.inputs.formats.input_file import InputFile, ReadSettings
from headrace.inputs.formats.readers import read_chunks
from headrace.inputs.roles import Roles, is_among
from headrace.parallel import gather
from headrace.storage.spool import Spool
from headrace.storage.storage import Storage, is_addressable, is_within
from headrace.table.core.view import TableView
from headrace.table.reading import as_stored, check_has_columns
from headrace.table.write.crash_guard import CrashGuard
from headrace.table.write.source import Piece, Positions, Source

_STANDARD_INPUT = ("-", "/dev/stdin")
_CHECKED_BYTES = 4 << 20
_COPIED_BYTES = 1 << 20
_FULL_LOAD_AGAIN = (
    "A DMS full load was written over the table's rows; if newer changes were loaded before it, "
    "load them again."
)


class NamedFiles(Source[Piece]):
    """Files in the order given. Making it raises if one is plainly wrong, before any is written."""

    name = None

    def __init__(self, paths: Sequence[str], view: TableView, settings: ReadSettings) -> None:
        roles, schema = view.definition.roles, view.snapshot.schema
        files = _find_files(paths, settings)
        check_outside(files, view)
        batches = _checked_batches(files, schema, roles)
        ahead = list(islice(gather(batches, _size, settings.commit_bytes), 2))
        if len(ahead) > 1:
            # This takes several commits, so first make sure that no later file is plainly wrong.
            for _ in _checked_batches(files, schema, roles, chunks_max=1):
                pass
        first = list(chain.from_iterable(ahead))
        is_reload = settings.format == "dms" and schema and not roles.sequence
        if is_reload and is_full_load(files[0].path):
            first[0] = replace(first[0], notices=(*first[0].notices, _FULL_LOAD_AGAIN))
        # Popping lets go of each batch once it is written.
        self._batches = chain((first.pop(0) for _ in range(len(first))), batches)

    def read(self, at: Positions, guard: CrashGuard) -> Iterable[Piece]:
        return (Piece(batch=batch, end=at) for batch in self._batches)


def check_outside(files: Iterable[InputFile], view: TableView) -> None:
    for file in files:
        if is_within(file.storage.location, view.storage.location):
            raise InvalidUsage(
                f"{file.origin} is in the table's folder, which is vacuumed; move it."
            )


def _size(batch: Batch) -> int:
    return batch.size


@contextmanager
def named_files(paths: Sequence[str], settings: ReadSettings) -> Iterator[list[InputFile]]:
    """Yield the files at some paths in the order of loading. `-` stands for standard input.

    That, and any pipe, is first copied whole, so every file can be read more than once.
    """
    files = _find_files(paths, settings)
    try:
        yield files
    finally:
        for file in files:
            if isinstance(file.storage, Spool):
                file.storage.close()


def keys_in_file(view: TableView, path: str) -> pa.Table:
    """Return the keys that a file lists, as the table stores them. Other columns are ignored."""
    check_has_columns(view)
    key = view.definition.key
    found = [view.columns(key).empty_table()]
    with named_files([path], ReadSettings(options=view.options)) as (file,):
        for batch in (chunk.batch for chunk in read_chunks(file)):
            for reject in batch.unparsed:
                raise InvalidInput(f"{reject} No key was taken; correct the file.")
            kept = [n for n, name in enumerate(batch.rows.column_names) if is_among(name, key)]
            if len(kept) < len(key):
                raise InvalidInput(f"{file.origin} must have the key's columns, {', '.join(key)}.")
            keys = Batch(rows=batch.rows.select(kept), operation=Operation.DELETE)
            keys = replace(keys, notation=batch.notation, locale=batch.locale, locate=batch.locate)
            found.append(as_stored(view, keys))
    return pa.concat_tables(found)


def _find_files(paths: Sequence[str], settings: ReadSettings) -> list[InputFile]:
    if sum(path in _STANDARD_INPUT for path in paths) > 1:
        raise InvalidUsage("Standard input can be read only once; give '-' once.")
    # A mistake in a path should not have to wait for a pipe to end.
    found = {path: find_file(path, settings) for path in paths if not _is_pipe(path)}
    for path in paths:
        if path not in found:
            found[path] = _read_pipe(path, settings)
    files = [found[path] for path in paths]
    if settings.format == "dms":
        files.sort(key=lambda file: not is_full_load(file.path))
    return files


def _is_pipe(path: str) -> bool:
    return path in _STANDARD_INPUT or (os.path.exists(path) and Path(path).is_fifo())


def _read_pipe(path: str, settings: ReadSettings) -> InputFile:
    origin = "standard input" if path in _STANDARD_INPUT else path

    def copy(stream: BinaryIO) -> InputFile:
        spool = Spool(iter(partial(stream.read, _COPIED_BYTES), b""), origin)
        name = os.path.basename(path)
        return InputFile(
            storage=spool, path=name, size=spool.size, origin=origin, settings=settings
        )

    try:
        if path not in _STANDARD_INPUT:
            with open(path, "rb") as pipe:
                return copy(pipe)
        if sys.stdin is None or sys.stdin.isatty():
            raise InvalidUsage(
                f"{path!r} stands for standard input, but nothing is piped in; pipe a file in, or "
                "name one."
            )
        return copy(sys.stdin.buffer)
    except OSError as error:
        raise UnreadableFile(
            f"Cannot read {origin} ({error.strerror or error}); save its content to a file first."
        ) from error


def find_file(path: str, settings: ReadSettings) -> InputFile:
    folder, name = os.path.split(path)
    if os.path.isdir(path):
        raise UnreadableFile(f"{path} is a folder; name its files, or use 'headrace run --once'.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise UnreadableFile(f"{path} is not a regular file; save its content to one first.")
    if not name or not is_addressable(name):
        raise UnreadableFile(f"{path!r} is a name that storage cannot open; rename the file.")
    storage = Storage(folder or ".")
    try:
        entry = storage.stat(name)
    except FileNotFoundError:
        raise UnreadableFile(f"There is no file {path}; check the path.") from None
    return InputFile(
        storage=storage,
        path=name,
        size=entry.size,
        origin=path,
        settings=settings,
        modified_us=entry.modified_ns // 1000,
    )


def _checked_batches(
    files: Sequence[InputFile], schema: pa.Schema, roles: Roles, chunks_max: int | None = None
) -> Iterator[Batch]:
    def batches() -> Iterator[Batch]:
        for file in files:
            named_us = file.settings.roles.shaping.named_us  # The load may outlast a swap.
            with _naming(file.origin):
                chunks = islice(read_chunks(file), chunks_max)
                yield from (replace(chunk.batch, named_us=named_us) for chunk in chunks)

    # Small files cost by their number, so they are checked together, and singly only to name one.
    for group in gather(batches(), _size, _CHECKED_BYTES):
        try:
            schema, roles = check_batches(group, schema, roles)
        except InvalidInput:
            for batch in group:
                with _naming(batch.origin):
                    schema, roles = check_batches([batch], schema, roles)
        yield from group


@contextmanager
def _naming(origin: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        if origin in str(error):
            raise
        raise type(error)(f"{origin}: {error}") from error
