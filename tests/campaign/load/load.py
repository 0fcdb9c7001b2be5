"""All the load of a campaign, each part in a thread of its own."""

import random
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

import headrace
from campaign.load.landing import Uploader
from campaign.load.pushing import Producer, record_appends
from campaign.load.sources import DatabaseWriter, TopicWriter
from campaign.load.watching import Watch
from campaign.tables import MIRRORED, TOPIC

_SLOW_SECONDS, _PATIENCE_SECONDS = 30, 150


class Load:
    def __init__(self, cluster, seed):
        self._cluster, self._seed, self._loops = cluster, seed, []
        self._is_ending, self.watch = threading.Event(), Watch(cluster)
        specs, self.has_moved = cluster.specs.values(), False
        self.producers = {spec.name: Producer(cluster, spec) for spec in specs if spec.push}
        self.uploaders = {
            spec.name: Uploader(cluster, spec, self.watch) for spec in specs if spec.file
        }
        self.database = cluster.database and DatabaseWriter(cluster.database)
        self.topic = cluster.broker and TopicWriter(cluster.broker)
        record_appends(self.producers)

    def start(self):
        for name, producer in self.producers.items():
            self._repeat(f"push {name}", producer.step, 0.6 if name == "plain" else 1.5)
        for name, uploader in self.uploaders.items():
            self._repeat(f"land {name}", uploader.step, 3)
        for name, writer in {MIRRORED: self.database, TOPIC: self.topic}.items():
            if writer:
                self._repeat(name, writer.step, 1.2)
        self._repeat("watch", self._watch, 1)
        self._repeat("rebalance", self._rebalance, 8)

    def in_background(self, work):
        """Return its future. A failure ends the campaign at its next wait."""

        def run():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        self._loops.append(future := Future())
        threading.Thread(target=run, daemon=True).start()
        return future

    def wait(self, condition, what, rest_seconds=0.1):
        """`what` names it, or is a function that says what is left."""
        started, has_said, say = time.monotonic(), False, what if callable(what) else lambda: what
        while True:
            for loop in self._loops:
                if loop.done():
                    loop.result()
            if found := condition():
                return found
            if time.monotonic() > started + _SLOW_SECONDS and not has_said:
                print(f"{' ' * 16}(waiting for {str(say())[:200]})", flush=True)
                has_said = True
            if time.monotonic() > started + _PATIENCE_SECONDS:
                problems = (self._cluster.status() or {}).get("problems")
                raise TimeoutError(f"Waited in vain for {say()}. The status says: {problems}")
            self._cluster.site.restart_what_has_ended()
            time.sleep(rest_seconds)

    def pause(self, seconds):
        end = time.monotonic() + seconds
        self.wait(lambda: time.monotonic() > end, "time to pass")

    def await_push(self):
        """Wait until a push that is made from now on has been committed."""
        number = len((producer := self.producers["plain"]).pushes) | 1
        self.wait(lambda: number in producer.results, "a push")

    def await_progress(self, tables=None):
        """Wait until every stripe of every table has gone on in each of its sources."""
        tables = tables or self._cluster.specs
        before = {
            table: self.wait(lambda t=table: self.watch.positions(t), f"a position in {table}", 0.3)
            for table in tables
        }
        for table, sources in before.items():

            def has_moved(table=table, sources=sources):
                now = self.watch.positions(table)
                return now and all(now.get(s, at).isdisjoint(at) for s, at in sources.items())

            self.wait(has_moved, f"{table} to go on from {sources}", 0.3)

    def finish(self):
        """Stop giving work, and wait until every receipt has its answer."""
        self._is_ending.set()
        self.wait(lambda: all(loop.done() for loop in self._loops), "the last receipts")

    def _repeat(self, name, step, rest_seconds):
        def loop():
            chance = random.Random(f"{self._seed} {name}")
            while not self._is_ending.wait(chance.uniform(0.5, 1.5) * rest_seconds):
                step(chance)
            while step(chance, is_ending=True):
                time.sleep(0.2)

        self.in_background(loop)

    def _watch(self, chance, *, is_ending=False):
        self.watch.check_status()
        if self.database:
            self.watch.read_slot()

    def _rebalance(self, chance, *, is_ending=False):
        client = self._cluster.client
        with suppress(headrace.MigrationRefused, headrace.ServiceError):
            if is_ending or not self._cluster.is_upgraded.is_set():
                return
            self.has_moved |= bool((progress := client.get_progress()).completed)
            if progress.state != "running":
                plan = client.calculate_plan(
                    2, chance.choice([1, 2, 2, 2] if self.has_moved else [1, 2])
                )
                client.execute_migration(plan, wait=False)
            elif chance.random() < 0.2:
                client.cancel_migration(wait=False)
