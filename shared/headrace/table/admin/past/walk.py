"""Going through a table's log from an earlier version, one commit at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from headrace.delta.actions import Action, DataFile
from headrace.delta.log.listing import LogListing, commit_path
from headrace.delta.log.log import read_commit
from headrace.delta.snapshot import Snapshot
from headrace.errors import VersionNotFound
from headrace.table.admin.past.columns import PastColumns
from headrace.table.core.view import TableView
from headrace.table.maintenance.vacuum import oldest_kept_version

# Some files of one version, with its columns.
Files = tuple[Sequence[DataFile], PastColumns]


class Step(NamedTuple):
    """A commit, with the files that it touched. The first step adds all that its version has."""

    version: int
    actions: Sequence[Action]
    before: Files
    after: Files

    @property
    def changes_rows(self) -> bool:
        files = (action.get("add") or action.get("remove") for action in self.actions)
        return any(file.get("dataChange", True) for file in files if file)


def oldest_readable(view: TableView) -> int:
    """The log outlasts the files, so it may go further back."""
    oldest = max(LogListing.read(view.storage).oldest, oldest_kept_version(view))
    return min(oldest, view.snapshot.version)


def walk(view: TableView, first: int) -> Iterator[Step]:
    """Yield the steps up to the view's version. Run it under `at_latest`, beside a vacuum."""
    storage, snapshot = view.storage, snapshot_at(view, first)
    columns = PastColumns.of(view, snapshot)
    actions = read_commit(storage, first) if storage.etag(commit_path(first)) else []
    yield Step(first, actions, ([], columns), (list(snapshot.files.values()), columns))
    later = range(first + 1, view.snapshot.version + 1)
    for version, actions in zip(
        later, storage.map(partial(read_commit, storage), later), strict=True
    ):
        touched = (action.get("add") or action.get("remove") for action in actions)
        paths = dict.fromkeys(file["path"] for file in touched if file)
        before = _live(snapshot, list(paths)), columns
        snapshot.apply(actions, version)
        if any("metaData" in action for action in actions):
            columns = PastColumns.of(view, snapshot)
        yield Step(version, actions, before, (_live(snapshot, list(paths)), columns))


def snapshot_at(view: TableView, version: int) -> Snapshot:
    try:
        return view.log.snapshot_at(version)
    except VersionNotFound as error:
        raise FileNotFoundError(str(error)) from error


def _live(snapshot: Snapshot, paths: Sequence[str]) -> list[DataFile]:
    return [snapshot.files[path] for path in paths if path in snapshot.files]
