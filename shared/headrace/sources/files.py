"""Loading files that are named one by one, as `headrace upsert` and `Table.load` do."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice

import pyarrow as pa

from headrace.declaration import Declaration
from headrace.errors import HeadraceError, InvalidInput, InvalidUsage, UnreadableFile
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.fit.conform import check_batches
from headrace.inputs.formats.dms_files import is_full_load
from headrace.inputs.formats.input_file import InputFile, ReadSettings, commit_sized
from headrace.inputs.formats.readers import read_chunks
from headrace.inputs.roles import Roles
from headrace.parallel import one_ahead
from headrace.storage.storage import Storage, is_addressable, is_within
from headrace.table.admin import declare
from headrace.table.core.result import WriteResult, counts_of
from headrace.table.core.view import TableView
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.preparing import prepare_ahead
from headrace.table.write.write import Write

REJECTS_RETURNED_MAX = 100
_CHECKED_BYTES = 4 << 20
FULL_LOAD_AGAIN = (
    "A DMS full load was written over the table's rows; if newer changes were loaded before it, "
    "load them again."
)


Progress = Callable[[Mapping[str, int]], None]


def load_files(
    table: str | Storage,
    paths: Sequence[str],
    flags: Declaration,
    on_progress: Progress = lambda totals: None,
) -> tuple[TableView, WriteResult]:
    """Write files into a table in the order given, creating the table if it is declared.

    The result has the totals and the first rejects. `on_progress` gets the totals after each
    commit, and no totals when a check of all the files begins.
    """
    try:
        return _load_files(table, paths, flags, on_progress)
    except MemoryError as error:
        raise HeadraceError(
            "Memory ran out while loading; allow the process more, and run the command again."
        ) from error


def _load_files(
    table: str | Storage, paths: Sequence[str], flags: Declaration, on_progress: Progress
) -> tuple[TableView, WriteResult]:
    view, is_new = declare.open_or_define(table, flags)
    roles, schema = view.definition.roles, view.snapshot.schema
    settings = view.read_settings(ReadSettings(format=flags.format))
    files = [_find_file(path, settings) for path in paths]
    for file in files:
        if is_within(file.storage.location, view.storage.location):
            raise InvalidUsage(
                f"{file.origin} is in the table's folder, which is vacuumed; move it."
            )
    is_reload = False
    if settings.format == "dms":
        files.sort(key=lambda file: not is_full_load(file.path))
        is_reload = bool(schema) and not roles.sequence and is_full_load(files[0].path)

    groups = commit_sized(_checked_batches(files, schema, roles), lambda batch: batch, settings)
    ahead = list(islice(groups, 2))
    if len(ahead) > 1:
        # This takes several commits, so first make sure that no later file is plainly wrong.
        on_progress({})
        for _ in _checked_batches(files, schema, roles, chunks_max=1):
            pass
    view = declare.save(view, flags, is_new=is_new)

    writer = StandaloneWriter(view)
    totals: Counter[str] = Counter()
    rejects: list[Reject] = []
    notices: dict[str, None] = {}
    nulled: dict[str, None] = {}
    try:
        for write in one_ahead(
            Write(batches=group, prepared=prepare_ahead(view, group))
            for group in chain((ahead.pop(0) for _ in range(len(ahead))), groups)
        ):
            result = writer.write(write)
            totals.update(counts_of(result))
            rejects += result.rejects[: REJECTS_RETURNED_MAX - len(rejects)]
            notices |= dict.fromkeys(result.notices)
            nulled |= dict.fromkeys(result.nulled_columns)
            on_progress(totals)
    except InvalidInput as error:
        if not totals.total():
            raise
        raise type(error)(f"{error} (The first {totals.total():,} rows are loaded.)") from error
    writer.upkeep.run_after_write(math.inf)
    return view, WriteResult(
        version=view.version,
        nulled_columns=tuple(nulled),
        rejects=tuple(rejects),
        notices=(*notices, *([FULL_LOAD_AGAIN] if is_reload else [])),
        repeated=False,
        **totals,
    )


def _find_file(path: str, settings: ReadSettings) -> InputFile:
    folder, name = os.path.split(path)
    if os.path.isdir(path):
        raise UnreadableFile(f"{path} is a folder; name its files, or use 'headrace run --once'.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise UnreadableFile(f"{path} is not a regular file; save its content to one first.")
    if not name or not is_addressable(name):
        raise UnreadableFile(f"{path!r} is a name that storage cannot open; rename the file.")
    storage = Storage(folder or ".")
    try:
        size = storage.stat(name).size
    except FileNotFoundError:
        raise UnreadableFile(f"There is no file {path}; check the path.") from None
    return InputFile(storage=storage, path=name, size=size, origin=path, settings=settings)


def _checked_batches(
    files: Sequence[InputFile], schema: pa.Schema, roles: Roles, chunks_max: int | None = None
) -> Iterator[Batch]:
    def batches() -> Iterator[Batch]:
        for file in files:
            with _naming(file.origin):
                yield from (chunk.batch for chunk in islice(read_chunks(file), chunks_max))

    # Small files cost by their number, so they are checked together, and singly only to name one.
    for group in commit_sized(batches(), lambda b: b, ReadSettings(commit_bytes=_CHECKED_BYTES)):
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
