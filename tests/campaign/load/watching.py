"""Looking at the live tables, while the faults strike."""

import re
import threading
from collections import defaultdict
from contextlib import suppress

from deltalake import DeltaTable

import headrace
from campaign.reading import digest, rows_of
from campaign.tables import MIRRORED
from support.processes import wait_until
from support.tables import open_view

_SLOT = (
    "SELECT confirmed_flush_lsn - '0/0' FROM pg_replication_slots "
    "WHERE plugin = 'pgoutput' AND NOT temporary AND confirmed_flush_lsn IS NOT NULL"
)
# A writer that meets one of these stops, which would otherwise show only as a timeout.
_DAMAGE = re.compile("two rows for one key|is damaged|from a backup")


class Watch:
    def __init__(self, cluster):
        self._cluster, self._views, self._looking = cluster, {}, threading.Lock()
        self.readings = defaultdict(
            dict
        )  # The digest of what a reader found, by table and version.
        self.slot_readings = []  # Where the slot was, and the table's version just afterwards.
        self.copying = []  # The versions between which the mirror had a reason to copy again.

    def look(self, table, at=lambda view: view.snapshot.version):
        """Return None if the storage cannot answer just now."""
        with self._cluster.lake.in_use, self._looking:
            view = self._views.pop(table, None)
            with suppress(headrace.StorageError, headrace.TableNotFound, FileNotFoundError):
                view = view or open_view(self._cluster.url(table))
                view.catch_up()
                found = view.at_latest(lambda: at(view))
                self._views[table] = view
                return found
        return None

    def positions(self, table):
        """Return every position that a stripe has, by source."""

        def by_source(view):
            stripes = [view.state.shard(n).positions for n in range(view.definition.stripes)]
            return {
                name: {each.get(name, ()) for each in stripes} for name in set().union(*stripes)
            }

        return self.look(table, by_source)

    def read(self, table):
        """Return the latest rows. A vacuum whose clock is ahead may overtake a reader."""
        failures = []

        def has_read():
            with self._cluster.lake.in_use:
                try:
                    reader = DeltaTable(self._cluster.url(table))
                    return [(reader.version(), rows_of(reader, self._cluster.specs[table]))]
                except Exception as error:
                    failures.append(error)
            assert len(failures) < 5, f"deltalake cannot read {table}: {failures[-1]}"
            return None

        ((version, rows),) = wait_until(has_read)
        self.readings[table][version] = digest(rows)
        ends = [name for name in rows.columns if name == "__END_AT"]
        assert rows.select("id", *ends).is_unique().all(), f"{table} has a key twice."
        return rows

    def read_slot(self):
        with self._cluster.lake.in_use:
            slots = self._cluster.database.query(_SLOT)
            if slots and (version := self.look(MIRRORED) or 0) > 0:
                self.slot_readings.append((int(slots[0][0]), version))

    def check_status(self):
        for table in (self._cluster.status() or {}).get("tables", ()):
            assert not _DAMAGE.search(str(table["failures"])), table["failures"]
        if (log := self._cluster.site.logs / "subscriber.log").exists():
            assert "is ahead of" not in log.read_text(), "The feed has a change that was lost."

    def after_power_cut(self):
        """A reader may have seen a commit that nobody was told of, and that is now gone."""
        self._views.clear()
        for table in self._cluster.specs:
            self.read(table)
            latest = self.look(table)
            self.readings[table] = {n: at for n, at in self.readings[table].items() if n <= latest}
            if table == MIRRORED:
                self.slot_readings = [(at, min(n, latest)) for at, n in self.slot_readings]
                self.read_slot()
