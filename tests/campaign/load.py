"""What keeps the cluster busy during a campaign, and remembers all that it was given."""

import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa
from deltalake import DeltaTable
from redis import RedisError

import headrace
from headrace.cluster.inbox.inbox import Inbox
from support.files import drop
from support.processes import wait_until

KEYS = 300


def sorted_rows(reader):
    return sorted(pa.table(reader.scan()).to_pylist(), key=lambda row: row["id"])


class Load:
    def __init__(self, cluster, seed):
        self._cluster, self._seed = cluster, seed
        self.folder, self.path = cluster.cli.folder, cluster.path("t")
        self.mirror = self.folder / "mirror"
        self.pushes = {}  # By name: the operation and the rows.
        self.names = {}  # By the id of each attempt.
        self.entries = []  # Each inbox entry's id and header, in the order of acceptance.
        self.results = {}  # By name.
        self.given_up = set()  # Lost pushes that had no idempotency key, and so were not resent.
        self.readings = {}  # The rows that a reader found in the real table, by version.
        self.files = {}  # By name: the good rows. Each file also has one bad row.
        self.resent = self.redis_faults = 0
        # Redis fails only between two appends, so that the id of every entry is known.
        self.appending = threading.RLock()
        self._is_ending, self._has_ended = threading.Event(), threading.Event()
        self._subscribers = []

    def __enter__(self):
        append = self._append = Inbox.append

        def recorded(inbox, header, *more):
            with self.appending:
                self.entries.append((entry := append(inbox, header, *more), header))
            return entry

        Inbox.append = recorded
        self._pool = ThreadPoolExecutor(5)
        self._mirroring = self._pool.submit(self._keep_mirroring)
        loops = self._push, self._land, self._rebalance
        self._loops = [
            self._pool.submit(loop, random.Random(f"{self._seed} {loop.__name__}"))
            for loop in loops
        ]
        self._loops.append(self._pool.submit(self._watch_for_duplicates))
        self.restart_subscriber()
        return self

    def __exit__(self, *exception):
        self._is_ending.set()
        self._has_ended.set()
        self._subscribers[-1].kill()
        self._subscribers[-1].wait()
        self._pool.shutdown()
        self._mirroring.result()
        Inbox.append = self._append

    def finish(self):
        """Stop giving work, and wait until every receipt has its answer."""
        self._is_ending.set()
        for loop in self._loops:
            loop.result(180)

    def check_running(self):
        for loop in (self._mirroring, *self._loops):
            if loop.done():
                loop.result()
        assert self._subscribers[-1].poll() is None, "The subscriber has failed."

    def await_progress(self):
        """Wait until a push that is made from now on has been committed, and read the table."""
        name = f"push {len(self.pushes) | 1}"
        wait_until(lambda: self.check_running() or name in self.results, seconds=120)
        self.read()

    def read(self, version=None):
        reader = DeltaTable(self.path, version=version)
        self.readings[reader.version()] = sorted_rows(reader)

    def restart_subscriber(self):
        for running in self._subscribers[-1:]:
            running.kill()
            running.wait()
        command = ["changes", self.path, "--follow", "--name", "s", "--syncpoint-interval", "1s"]
        with (self.folder / f"changes-{len(self._subscribers):05}.jsonl").open("w") as output:
            self._subscribers.append(
                subprocess.Popen([sys.executable, "-m", "headrace", *command], stdout=output)
            )

    def _push(self, chance):
        waiting = {}
        while not self._has_ended.is_set() and (waiting or not self._is_ending.is_set()):
            if len(waiting) < 30 and not self._is_ending.is_set():
                name = f"push {len(self.pushes)}"
                operation = chance.choice(["upsert", "upsert", "patch", "delete"])
                fields = {"upsert": {"v": name, "w": name}, "patch": {"w": name}, "delete": {}}
                rows = [{"id": n, **fields[operation]} for n in chance.sample(range(KEYS), 12)]
                self.pushes[name], waiting[name] = (operation, rows), (None, 0)
            for name, (receipt, faults_before) in list(waiting.items()):
                key = name if int(name.split()[1]) % 2 else None
                state = receipt.state if receipt else "unsent"
                assert state != "refused"
                assert state != "lost" or faults_before < self.redis_faults, "Redis lost nothing."
                if state == "committed":
                    self.results[name] = waiting.pop(name)[0].wait()
                elif state == "lost" and key is None:
                    self.given_up.add(name)
                    del waiting[name]
                elif state in ("lost", "unsent"):
                    self.resent += state == "lost"
                    waiting[name] = self._send(name, key)
            time.sleep(0.15)

    def _send(self, name, key):
        operation, rows = self.pushes[name]
        with self.appending, suppress(headrace.ServiceError, headrace.TableNotFound):
            receipt = getattr(self._cluster.client, operation)("t", rows, idempotency_key=key)
            self.names[receipt.id] = name
            return receipt, self.redis_faults
        return None, 0

    def _land(self, chance):
        while not self._is_ending.wait(1):
            name = f"{len(self.files)}.jsonl"
            self.files[name] = [
                {"id": n, "v": name, "w": name} for n in chance.sample(range(KEYS), 12)
            ]
            drop(self.folder / "landing", name, [*self.files[name], {"v": "no key"}])

    def _rebalance(self, chance):
        client = self._cluster.client
        while not self._is_ending.wait(chance.uniform(2, 8)):
            with suppress(headrace.MigrationRefused, headrace.ServiceError):
                if client.get_progress().state != "running":
                    client.execute_migration(
                        client.calculate_plan(2, chance.choice([1, 2, 2])), wait=False
                    )
                elif chance.random() < 0.2:
                    client.cancel_migration(wait=False)

    def _watch_for_duplicates(self):
        """A writer that finds a key twice stops, which would otherwise show only as a timeout."""
        while not self._is_ending.wait(1):
            with suppress(RedisError):
                failures = str([table["failures"] for table in self._cluster.figures()["tables"]])
                assert "two rows for one key" not in failures, failures

    def _keep_mirroring(self):
        while not self._has_ended.wait(0.5):
            self.mirror_now()
        self.mirror_now()

    def mirror_now(self):
        """Keep every file that the table has ever had, so that each version can be read later."""
        for folder, _, names in os.walk(self.path):
            if not folder.endswith(("staging", "moves", "subscriptions")):
                copy = self.mirror / os.path.relpath(folder, self.path)
                copy.mkdir(parents=True, exist_ok=True)
                for name in names:
                    with suppress(FileExistsError, FileNotFoundError):
                        os.link(f"{folder}/{name}", copy / name)
