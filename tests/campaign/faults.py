"""The faults. Each returns only once it has seen that it fired."""

import os
import signal
import time
from contextlib import suppress

import psutil

from headrace import Table
from headrace.cluster.core import names
from headrace.delta.actions import commit_info
from headrace.delta.log.log import Log
from headrace.storage.storage import Storage
from support.processes import wait_until

LEASE_SECONDS = 4
ORDERS = [
    "fail a write",
    "fail a read",
    "fail a listing",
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
            "fail a delete": (1, lambda: self._order("fail a delete")),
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
            "restart Redis": (1, lambda: self._to_redis(self._restart, loses=False)),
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

    def _freeze(self, part, seconds_max, meanwhile=lambda: None):
        victims = []

        def has_stopped_any():
            for victim in self._processes_of(part) or ():
                with suppress(psutil.NoSuchProcess):
                    victim.suspend()
                    victims.append(victim)
                    wait_until(lambda v=victim: v.status() in ("stopped", "zombie"))
            return any(victim.is_running() for victim in victims)

        try:
            wait_until(has_stopped_any)
            time.sleep(self._chance.uniform(0, seconds_max))
            meanwhile()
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

        # While the standby serves, only its group has a successor: the group's own worker.
        found = wait_until(lambda: len(found := serving()) == 2 and found)
        name, group = self._chance.choice([f for f in found if f[0] == "standby"] or found)
        holder = wait_until(lambda: self._server.client.get(names.lease_key(group)))

        def await_successor():
            # A group without shards gets no successor, and needs none for progress.
            wait_until(lambda: self._server.client.get(names.lease_key(group)) != holder)
            self._load.await_progress()

        self._freeze(name, 0, await_successor)

    def _to_redis(self, fault, loses=True):
        redis = self._server.client
        with self._load.appending:
            redis.set("campaign", run := redis.info()["run_id"])
            self._load.redis_faults += 1
            fault()
            assert redis.get("campaign") != run if loses else redis.info()["run_id"] != run
            redis.delete("campaign")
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
        commit, log = self._load.path / marker.read_text(), Log(Storage(self._load.path))

        def has_committed():
            log.catch_up()
            return log.commit([commit_info("WRITE", time.time_ns() // 10**6)])

        # Cleanup needs a later checkpoint, and spares the newest 50 versions.
        for commits in (2, 52):
            for _ in range(commits):
                wait_until(has_committed)
            Table.open(self._load.path).compact()
            self._load.mirror_now()

        def is_cleaned():
            Table.open(self._load.path).vacuum(2, force=True)
            return not commit.exists()

        wait_until(is_cleaned)
        marker.unlink()
        wait_until((resumed := self._folder / "resumed").exists)
        resumed.unlink()
