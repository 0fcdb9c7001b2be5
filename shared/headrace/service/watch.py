"""Following a running load in the table itself, so that its counts survive any crash of a part."""

import time
from collections import Counter
from collections.abc import Sequence

from headrace.cluster.core.transport.settings import REMOTE_REST_SECONDS
from headrace.inputs.batch import Reject
from headrace.service.reporter import LoadNews, Reporter
from headrace.sources.kafka.settings import Topic
from headrace.sources.landing.folder import PURGED, LandingFolder, Listing
from headrace.sources.landing.outcomes import FileStatus
from headrace.sources.landing.seen_log import due_seen_logs
from headrace.storage.backend import FileEntry
from headrace.table.core.journal import REJECTS
from headrace.table.core.result import NOTICE, NULLED
from headrace.table.core.view import TableView
from headrace.table.journals import rejects
from headrace.table.maintenance.upkeep import Upkeep

RELIST_SECONDS = 1


class Watch:
    """A follower of one table's load: what is new in it, and what is still to come."""

    def __init__(
        self,
        folders: Sequence[LandingFolder],
        listings: Sequence[Listing],
        reporter: Reporter,
        view: TableView,
        topics: Sequence[Topic] = (),
    ) -> None:
        self._reporter = reporter
        self._folders, self._topics, self._view = folders, topics, view
        self._upkeep = Upkeep(self._view)
        self._before = self._stored_totals()
        self._reported: Counter[str] = Counter()
        self._too_old = [
            (e, why) for found in listings for e, why in found.too_old.items() if why != PURGED
        ]
        self._held = [held for found in listings for held in found.held.items()]
        # --once is for the files that are here now: later ones must not keep it running for ever.
        self._awaited = {
            folder: {entry.path: entry for entry in listing.new}
            for folder, listing in zip(folders, listings, strict=True)
        }
        self._unsettled: set[str] = set()
        self._listed = self._looked = time.monotonic()

    @property
    def totals(self) -> Counter[str]:
        totals = self._reported + Counter(files_skipped=len(self._too_old))
        totals.update({"messages": 0} if self._topics else {})
        return totals

    def is_due(self) -> bool:
        """Say whether to look at the table again."""
        if (
            not self._view.storage.is_local
            and time.monotonic() < self._looked + REMOTE_REST_SECONDS
        ):
            return False
        self._looked = time.monotonic()
        return True

    def report_too_old(self) -> None:
        if self._too_old:
            entry, reason = self._too_old[0]
            self._reporter.skipping(entry.path, reason, len(self._too_old) - 1)

    def report_held(self) -> None:
        if self._held:
            entry, reason = self._held[0]
            self._reporter.note(f"{entry.path} waits. {reason}")

    def report(self) -> None:
        totals = self._stored_totals() - self._before
        if counts := totals - self._reported:
            reject_count = counts["rejected"] + counts["files_rejected"] + counts["files_skipped"]
            unheard = [name for name in counts if name not in self._reported]
            news = LoadNews(
                counts=counts,
                reject_count=reject_count,
                first_rejects=self._first_rejects(reject_count) if reject_count else [],
                nulled_columns=[n.removeprefix(NULLED) for n in counts if n.startswith(NULLED)],
                notices=[n.removeprefix(NOTICE) for n in unheard if n.startswith(NOTICE)],
            )
            self._reporter.loaded(news)
        self._reported = totals

    def files_left(self) -> int:
        is_time_to_list = time.monotonic() - self._listed > RELIST_SECONDS
        left = 0
        for folder, awaited in self._awaited.items():
            folder.log.catch_up()
            if waiting := folder.log.waiting:  # Spare the workers' cores until the rest matters.
                left += waiting
                continue
            # A file that was skipped has gone or changed, and only a listing says which.
            unlogged = [
                path
                for path, entry in awaited.items()
                if folder.log.latest_status(entry) is FileStatus.SKIPPED
            ]
            if unlogged and is_time_to_list:
                self._look_again(folder, awaited, unlogged)
            for path in [
                p
                for p, e in awaited.items()
                if folder.log.latest_status(e) in (FileStatus.LOADED, FileStatus.REJECTED)
            ]:
                del awaited[path]
            left += sum(path in awaited for path in unlogged)
        return left

    def messages_left(self) -> int | None:
        """Count the offsets before the topics' `until`. Return None if there is no topic."""
        if not self._topics:
            return None
        from headrace.sources.kafka.position import messages_left

        return self._view.at_latest(lambda: sum(messages_left(self._view, t) for t in self._topics))

    def is_maintenance_due(self) -> bool:
        """Say whether the maintenance worker has work."""
        return bool(self._upkeep.owed() or due_seen_logs(self._view))

    def is_maintenance_owed(self) -> bool:
        """Say whether maintenance is due, or a poll has yet to clean loaded files away."""
        if self.is_maintenance_due():
            return True
        cleans = self._view.options.clean_source != "off"
        return cleans and any(folder.list_files().loaded for folder in self._folders)

    def _look_again(
        self, folder: LandingFolder, awaited: dict[str, FileEntry], paths: list[str]
    ) -> None:
        new = folder.list_files().new
        waiting = [
            e for e in folder.log.latest if folder.log.latest_status(e) is FileStatus.WAITING
        ]
        now = {entry.path: entry for entry in (*waiting, *new)}
        for path in paths:
            if path not in now:
                del awaited[path]
                continue
            if now[path] != awaited[path] and path not in self._unsettled:
                self._unsettled.add(path)
                self._reporter.note(f"Waiting for {path}, which is still being written.")
            awaited[path] = now[path]
        self._listed = time.monotonic()

    def _first_rejects(self, count: int) -> Sequence[Reject]:
        view, wanted = self._view, self._reporter.rejects_wanted
        return view.at_latest(
            lambda: rejects.latest_rejects(
                view.storage, view.state.segments(REJECTS), count, wanted
            )
        )

    def _stored_totals(self) -> Counter[str]:
        totals = self._view.at_latest(lambda: self._view.state.totals)
        sources = [
            *(f.log.source for f in self._folders),
            *(topic.source for topic in self._topics),
        ]
        return sum((Counter(totals.get(source, {})) for source in sources), Counter())
