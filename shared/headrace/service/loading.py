"""Running the service for one table's folders and topics, until it is done or asked to stop."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.cluster.core import names
from headrace.cluster.core.registry import Failure
from headrace.cluster.core.transport.connection import check_redis
from headrace.cluster.registrar import Declared
from headrace.declaration import Declaration
from headrace.errors import HeadraceError, InvalidUsage, ServiceError, StorageError
from headrace.service.reporter import Reporter, Troubles
from headrace.service.service import Service, serving
from headrace.service.supervision.stopping import StopRequest
from headrace.service.supervision.supervisor import Supervisor
from headrace.service.watch import Watch
from headrace.sources.kafka.opening import open_checked
from headrace.sources.kafka.settings import Topic, declare_topic, is_topic
from headrace.sources.landing.folder import (
    LandingFolder,
    Listing,
    attach,
    check_apart,
    check_cleaning,
    check_modes,
    check_some_file_fits,
)
from headrace.sources.landing.listing import Folder
from headrace.storage.storage import Storage
from headrace.table.admin import declare
from headrace.table.core.view import TableView

_TICK_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class LoadOutcome:
    """How a run ended: its table, and the counts that it added."""

    view: TableView
    totals: Counter[str]
    is_done: bool  # False if it was asked to stop first.


def load_folders(
    landing: Sequence[str],
    table: str,
    flags: Declaration,
    stop: StopRequest,
    reporter: Reporter,
    *,
    glob: str | None,
    once: bool,
    groups: int | None,
    redis_url: str | None,
    state_dir: Path,
) -> LoadOutcome:
    """Load files as they land; with `once`, only until those that are there now are loaded.

    A mistake in the arguments is raised before anything is created or started.
    """
    given = [Folder.from_argument(name, glob, flags.mode) for name in landing if not is_topic(name)]
    topics = [
        declare_topic(u, mode=flags.mode, format=flags.format) for u in landing if is_topic(u)
    ]
    if len({topic.name for topic in topics}) < len(topics):
        raise InvalidUsage("A table can read only one topic of a name; give each once.")
    state = state_dir.absolute()
    view, is_new = declare.open_or_define(table, flags)
    check_apart([folder.storage for folder in given], view.storage, Storage(state))
    folders = LandingFolder.of(view, given)
    check_modes(folders, flags.format)
    listings = [_first_listing(folder, may_wait=not (once or is_new)) for folder in folders]
    if is_new or (once and flags.format != "auto"):
        check_some_file_fits(dict(zip(folders, listings, strict=True)), flags.format)
    topics = [_checked(topic, view, flags.format, once=once, is_new=is_new) for topic in topics]
    confirms_cleaning = "clean_source" in flags.options
    check_cleaning(folders, confirms_cleaning=confirms_cleaning)
    if redis_url is not None:
        check_redis(redis_url)

    with Supervisor(state, reporter.note) as supervisor:
        view = declare.save(view, flags, is_new=is_new)
        folders = LandingFolder.of(view, given)
        reporter.attaching(folders)
        attach(folders, confirms_cleaning=confirms_cleaning)
        watch = Watch(folders, listings, reporter, view, topics)
        watch.report_too_old()
        watch.report_held()
        name = view.storage.location.rpartition("/")[2]
        declared = Declared(name, view.reopen, given, flags.format, topics)
        with serving(
            [declared],
            redis_url,
            supervisor,
            state,
            reporter,
            groups=groups,
            maintains_on_demand=once,
        ) as service:
            if not once:
                watched = ", ".join(
                    [*(n for n in landing if not is_topic(n)), *(t.origin for t in topics)]
                )
                kinds = " and ".join(["files"] * bool(given) + ["messages"] * bool(topics))
                reporter.note(f"Watching {watched} for {kinds} to load into {table}. Ctrl-C stops.")
            is_done = _supervise(service, watch, stop, reporter, once=once)
            reporter.stopping()
    watch.report()
    return LoadOutcome(view=view, totals=watch.totals, is_done=is_done)


def _checked(topic: Topic, view: TableView, format: str, *, once: bool, is_new: bool) -> Topic:
    """A service waits for the broker of a table that it has had before."""
    topic.client_settings()
    return open_checked(topic, view, format, once=once).topic if once or is_new else topic


def _first_listing(folder: LandingFolder, *, may_wait: bool) -> Listing:
    """A service waits for a folder that it has had before. Any other is probably misspelt."""
    try:
        return folder.list_files()
    except StorageError:
        if not may_wait or not folder.log.end:
            raise
        return Listing()


def _supervise(
    service: Service, watch: Watch, stop: StopRequest, reporter: Reporter, *, once: bool
) -> bool:
    """Return True when --once has nothing left to do, and False when asked to stop."""
    troubles, own_failures, left = Troubles(reporter), 0, 1
    while not stop.is_set:
        failures = [failure for _, failure in service.supervise()]
        try:
            if not watch.is_due():
                time.sleep(_TICK_SECONDS)
                continue
            files, messages = watch.files_left(), watch.messages_left()
            left = files + (messages or 0)
            watch.report()
            if service.lacks_maintenance and watch.is_maintenance_due():
                service.start_maintenance()
            is_done = once and not (
                left or service.has_first_pushes() or watch.is_maintenance_owed()
            )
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
            reporter.waiting(files, once=once) if messages is None else reporter.consuming(messages)
        for failure in failures:
            if (
                once
                and failure.is_lasting
                and not (left and failure.task in names.MAINTENANCE_TASKS)
            ):
                raise ServiceError(failure.message)
        troubles.update(failure.message for failure in failures if failure.times)
        time.sleep(_TICK_SECONDS)
    return False
