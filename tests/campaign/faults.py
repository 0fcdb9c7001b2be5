"""The faults. Each returns only once it has seen that it fired."""

import os
import signal
import time
from contextlib import suppress

import psutil

from headrace import Table
from headrace.cluster import names
from support.processes import wait_until
from support.tables import open_store

LEASE_SECONDS = 4
ORDERS = [
    "fail a write",
    "fail a read",
    "fail a listing or a delete",
    "fail a sync",
    "lose a commit's reply",
    "lose another reply",
    "drop a task",
    "duplicate a task",
]


class Faults:
    def __init__(self, cluster, redis_server, load, chance):
        self._cluster, self._server, self._load, self._chance = cluster, redis_server, load, chance
        self._folder = cluster.cli.folder
        redis_server.back_up()
        # Each with its weight. The slow ones are rarer.
        self.all = {name: (5, lambda name=name: self._order(name)) for name in ORDERS} | {
            "die after a commit": (1, lambda: self._order("die after a commit")),
            "fill the disk": (3, self._fill_the_disk),
            "kill a worker": (
                2,
                lambda: self._kill(chance.choice([0, 1, "standby", "maintenance"])),
            ),
            "kill beat": (1, lambda: self._kill("beat")),
            "kill the subscriber": (1, load.restart_subscriber),
            "freeze a worker": (2, lambda: self._freeze(chance.choice([0, 1, "maintenance"]), 0.5)),
            "freeze a worker past its lease": (0.7, self._freeze_past_lease),
            "freeze beat": (1, lambda: self._freeze("beat", 1)),
            "restart Redis": (1, lambda: self._to_redis(self._restart)),
            "roll Redis back": (1, lambda: self._to_redis(redis_server.roll_back)),
            "wipe Redis": (1, lambda: self._to_redis(self._wipe)),
            "resume a stalled writer after log cleanup": (0.5, self._stall),
        }

    def _order(self, name):
        (order := self._folder / "orders" / name).touch()
        wait_until(lambda: self._load.check_running() or not order.exists(), seconds=120)

    def _fill_the_disk(self):
        self._order("fill the disk")
        wait_until((marker := self._folder / "disk is full").exists)
        time.sleep(self._chance.uniform(0, 0.5))
        marker.unlink()

    def _processes_of(self, part):
        """Return what a part's supervisor runs, but for its reaper."""
        with suppress(psutil.NoSuchProcess):
            return [
                p for p in self._cluster.processes_of(part)[1:] if "reaper" not in str(p.cmdline())
            ]

    def _kill(self, part):
        victim = wait_until(lambda: self._processes_of(part))[0]
        with suppress(ProcessLookupError):
            os.killpg(victim.pid, signal.SIGKILL)
        wait_until(lambda: not victim.is_running())

    def _freeze(self, part, seconds_max, until=lambda: True):
        victims = wait_until(lambda: self._processes_of(part))
        try:
            for victim in victims:
                with suppress(psutil.NoSuchProcess):
                    victim.suspend()
                    wait_until(
                        lambda v=victim: v.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
                    )
            time.sleep(self._chance.uniform(0, seconds_max))
            wait_until(until)
        finally:
            for victim in victims:
                with suppress(psutil.NoSuchProcess):
                    victim.resume()

    def _freeze_past_lease(self):
        def serving():
            parts = {
                p["pid"]: p["group"]
                for p in self._cluster.figures()["parts"]
                if p["role"] == "group"
            }
            found = (
                (name, p.pid) for name in (0, 1, "standby") for p in self._processes_of(name) or ()
            )
            return [(name, parts[pid]) for name, pid in found if pid in parts]

        name, group = self._chance.choice(wait_until(serving))
        holder = wait_until(lambda: self._server.client.get(names.lease_key(group)))
        self._freeze(name, 1, lambda: self._server.client.get(names.lease_key(group)) != holder)

    def _to_redis(self, fault):
        with self._load.appending:
            self._server.client.set("campaign", "before")
            before = self._server.client.info()["run_id"]
            fault()
            assert self._server.client.info()["run_id"] != before or not self._server.client.get(
                "campaign"
            )
            self._server.client.delete("campaign")
            if self._chance.random() < 0.7:
                self._server.back_up()

    def _restart(self):
        self._server.stop()
        self._server.start()

    def _wipe(self):
        self._server.client.flushall()

    def _stall(self):
        self._order("stall")
        wait_until((marker := self._folder / "stalled").exists)
        commit, store = self._load.path / marker.read_text(), open_store(self._load.path)
        # Cleanup needs a later checkpoint, and spares the newest 50 versions.
        for commits in (2, 52):
            for _ in range(commits):
                store.until_committed(lambda: store.commit("WRITE") or None)
            Table.open(self._load.path).compact()
        assert commit.exists()
        self._load.mirror_now()

        def is_cleaned():
            Table.open(self._load.path).vacuum(2, force=True)
            return not commit.exists()

        wait_until(is_cleaned)
        marker.unlink()
