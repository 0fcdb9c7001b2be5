"""`headrace run`: start the service, report what it loads, and stop it."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from headrace.cli import tables
from headrace.cli.flags import TableFlags
from headrace.cli.output import DONE, FAILED, counted, describe_load, note, show_status
from headrace.cli.service import Service, StopRequest, serving
from headrace.cli.summary import (
    REJECTS_SHOWN,
    note_nulled,
    note_rejects,
    note_unused_types,
    summarise,
)
from headrace.cli.supervisor import Supervisor
from headrace.cluster.connection import check_redis
from headrace.cluster.registry import Failure, Registration
from headrace.delta.storage import Entry, Storage, is_addressable
from headrace.errors import HeadraceError, InvalidInput, InvalidUsage, ServiceError, StorageError
from headrace.inputs.conform import check_batch
from headrace.inputs.formats import read_chunks
from headrace.inputs.source import InputFile, ReadSettings
from headrace.landing.folder import LandingFolder
from headrace.landing.listing import is_ignored
from headrace.table import rejects
from headrace.table.result import NULLED
from headrace.table.store import TableStore
from headrace.table.upkeep import Upkeep

_TICK_SECONDS = 0.1
_RELIST_SECONDS = 1
_FAILURES_MAX = 5  # With --once, of an error that may pass.


def run_service(
    landing: str,
    table: str,
    flags: TableFlags,
    stop: StopRequest,
    *,
    once: bool,
    redis_url: str | None,
    state_dir: str,
    as_json: bool,
) -> int:
    folder, state = Storage(landing), Path(state_dir).absolute()
    store, is_new = tables.open_or_define(table, flags)
    _check_apart(folder, store.storage, Storage(state))
    source = LandingFolder(store, folder)
    present = source.unseen_files()
    if is_new or flags.format != "auto":
        _check_some_file_fits(folder, present, store, ReadSettings(format=flags.format))
    if redis_url is not None:
        check_redis(redis_url)

    with Supervisor(state, note) as supervisor:
        if is_new:
            store = tables.create(store, flags)
        watch = _Watch(LandingFolder(store, folder))
        registration = Registration(
            name=store.storage.location.rpartition("/")[2],
            location=store.storage.location,
            table_id=store.definition.id,
            landing=folder.location,
            format=flags.format,
        )
        with serving(registration, redis_url, supervisor, state) as service:
            if not once:
                note(f"Watching {landing} for files to load into {table}. Ctrl-C stops.")
            is_done = _supervise(service, watch, stop, once=once)
            show_status("Stopping...")
    watch.report()
    show_status("")
    note_unused_types(store, flags.types)
    status = summarise(store, watch.totals, as_json=as_json)
    if once and not is_done:
        note("headrace: Stopped before the work was done; run the command again to carry on.")
        return FAILED
    return status if once else DONE


class _Watch:
    """Follows the load in the table itself, so that its figures survive any crash of a part."""

    def __init__(self, folder: LandingFolder) -> None:
        self._folder = folder
        self.upkeep = Upkeep(folder.store)
        self._before = self._stored_totals()
        self.totals: Counter[str] = Counter()
        # --once is for the files that are here now: later ones must not keep it running for ever.
        self._awaited = {entry.path: entry for entry in folder.unseen_files()}
        self._at_start = dict(self._awaited)
        self._unsettled: set[str] = set()
        self._listed = time.monotonic()

    def report(self) -> None:
        totals = self._stored_totals() - self._before
        if news := totals - self.totals:
            store = self._folder.store
            if count := news["rejected"] + news["files_rejected"] + news["files_skipped"]:
                segments = store.state.journals.get(rejects.JOURNAL, [])
                note_rejects(
                    rejects.latest_rejects(store.storage, segments, count, REJECTS_SHOWN), count
                )
            note_nulled([name.removeprefix(NULLED) for name in news if name.startswith(NULLED)])
            note(describe_load(news))
        self.totals = totals

    def files_left(self) -> int:
        folder = self._folder
        if self._awaited and time.monotonic() - self._listed > _RELIST_SECONDS:
            # A file may have gone, or changed, while it waited.
            self._awaited = {e.path: e for e in folder.unseen_files() if e.path in self._awaited}
            self._listed = time.monotonic()
        logged = folder.files_to_load()
        self._awaited = {
            p: entry for p, entry in self._awaited.items() if entry not in folder.log.seen
        }
        return logged + len(self._awaited)

    def note_unsettled(self) -> None:
        for entry in self._awaited.values():
            if entry.path not in self._unsettled and entry != self._at_start[entry.path]:
                self._unsettled.add(entry.path)
                note(f"Waiting for {entry.path}, which is still being written.")

    def _stored_totals(self) -> Counter[str]:
        store = self._folder.store
        return Counter(store.at_latest(lambda: store.state.totals.get(self._folder.source, {})))


def _supervise(service: Service, watch: _Watch, stop: StopRequest, *, once: bool) -> bool:
    """Return True when --once has nothing left to do, and False when asked to stop."""
    told: set[str] = set()
    own_failures = 0
    while not stop.is_set:
        failures = service.tend()
        try:
            left = watch.files_left()
            watch.report()
            is_done = once and not left and not watch.upkeep.owed()
        except HeadraceError as error:
            own_failures += 1
            is_transient = isinstance(error, StorageError)
            failures.append(
                Failure(message=str(error), is_transient=is_transient, times=own_failures // 10)
            )
        else:
            own_failures = 0
            if is_done:
                return True
            idle = "Finishing maintenance..." if once else "Waiting for files..."
            show_status(f"{counted(left, 'file')} to load..." if left else idle)
            if once:
                watch.note_unsettled()
        for failure in failures:
            if once and (not failure.is_transient or failure.times >= _FAILURES_MAX):
                raise ServiceError(failure.message)
            if failure.times and failure.message not in told:
                note(f"Retrying: {failure.message}")
        told = {failure.message for failure in failures if failure.times}
        time.sleep(_TICK_SECONDS)
    return False


def _check_apart(folder: Storage, table: Storage, state: Storage) -> None:
    """Headrace's own files must not be taken for input, nor input for a table's leftovers."""
    for name, other in (("table", table), ("--state-dir", state)):
        inside = os.path.relpath(other.location, folder.location).split(os.sep)
        if inside == ["."] or not any(map(is_ignored, inside)):
            raise InvalidUsage(f"The {name} is inside the landing folder; put it elsewhere.")
    for name, other in (("landing folder", folder), ("--state-dir", state)):
        if f"{other.location}/".startswith(f"{table.location}/"):
            raise InvalidUsage(f"The {name} is inside the table's folder; put it elsewhere.")


def _check_some_file_fits(
    folder: Storage, files: Sequence[Entry], store: TableStore, settings: ReadSettings
) -> None:
    """Catch a misspelt key before it is fixed, and a wrong format before it rejects all."""
    errors = []
    for entry in (entry for entry in files if entry.size and is_addressable(entry.path)):
        file = InputFile(
            storage=folder, path=entry.path, size=entry.size, origin=entry.path, settings=settings
        )
        try:
            check_batch(
                next(read_chunks(file)).batch, store.snapshot.schema, store.definition.roles
            )
        except InvalidInput as error:
            errors.append(error)
        except FileNotFoundError:
            continue
        else:
            return
    if errors:
        raise errors[0]
