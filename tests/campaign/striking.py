"""The order and the pace of the faults."""

import random
import re
import time
from collections import Counter

from campaign.faults import disks, inner, network, operations, processes, servers  # noqa: F401
from campaign.faults.kinds import KINDS, Scene

_INNER_SHARE = 0.8


def _plan(chance, weights, count):
    """Each kind comes at least once."""
    more = weights and chance.choices(
        list(weights), weights.values(), k=max(0, count - len(weights))
    )
    return chance.sample([*weights, *more], len(weights) + len(more))


class Striker:
    def __init__(self, cluster, load, arguments):
        self._scene = Scene(cluster, load, chance := random.Random(arguments.seed))
        self.fired, self._started = Counter(), time.monotonic()
        present = {"", "disk" if cluster.lake.is_local else "s3", *cluster.specs}
        wanted = re.compile(arguments.only).search
        kinds = {n: kind.weight for n, kind in KINDS.items() if kind.needs in present and wanted(n)}
        orders = {name: weight for name, weight in inner.ORDERS.items() if wanted(name)}
        if not cluster.lake.is_local:
            orders.pop("fail a sync", None)
        share = _INNER_SHARE if kinds and orders else bool(orders)
        self._orders = _plan(chance, orders, round(arguments.faults * share))
        self._outer = _plan(chance, kinds, arguments.faults - len(self._orders))
        self._orders_each = len(self._orders) / max(1, len(self._outer))

    def strike(self):
        cluster, load, chance = self._scene
        load.await_progress([name for name, spec in cluster.specs.items() if spec.is_released])
        cluster.upgrade(chance)
        self._note("upgrade from release 0.1")
        load.await_progress()
        ordering, operating = load.in_background(self._give_orders), 0
        while self._outer:
            if (operating := operating + 1) % 3 == 0:
                (operations.reshard if operating % 2 else operations.reconfigure)(self._scene)
            self._strike_next()
            # The other faults strike a cluster that is still recovering.
            if (luck := chance.random()) < 0.25:
                load.await_progress()
                load.watch.read(chance.choice(list(cluster.specs)))
            elif luck < 0.65:
                load.await_push()
        while not ordering.done():
            count = len(self._orders)
            load.wait(lambda count=count: len(self._orders) < count or ordering.done(), "a fault")
        load.await_progress()

    def _strike_next(self):
        load, chance, name = self._scene.load, self._scene.chance, self._outer.pop()
        with (kind := KINDS[name]).strike(self._scene):
            self._note(name)
            if kind.is_lasting:
                end = time.monotonic() + chance.choice([0.3, 1, 2, 4, 7])
                if self._outer and KINDS[self._outer[-1]].may_overlap:
                    self._strike_next()
                load.pause(end - time.monotonic())

    def _give_orders(self):
        while self._orders:
            while len(self._orders) <= (len(self._outer) - 1) * self._orders_each:
                time.sleep(0.05)
            inner.order(self._scene, name := self._orders[-1])
            self._note(name)
            self._orders.pop()

    def _note(self, name):
        self.fired[name] += 1
        self.say(f"{self.fired.total():4}  {name}")

    def say(self, text):
        print(f"{time.monotonic() - self._started:6.1f} s  {text}\n", end="", flush=True)
