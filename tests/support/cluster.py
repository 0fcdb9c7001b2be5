"""A cluster whose parts share only Redis and the tables: each is a command with its own folder."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

import headrace
from headrace.cluster.core.transport.connection import connect
from headrace.cluster.status import read_status
from support.model import Model
from support.processes import wait_until


def config_text(settings):
    def lines(settings):
        for key, value in settings.items():
            if isinstance(value, dict):
                yield from lines({f"{key}.{inner}": item for inner, item in value.items()})
            else:
                yield f"{key} = {json.dumps(value)}\n"

    return "".join(lines(settings))


def write_config(folder, tables, **top):
    whole = {name: {"path": f"lake/{name}", "key": "id"} | table for name, table in tables.items()}
    (folder / "headrace.toml").write_text(config_text(top | {"tables": whole}))


def up(cli, *flags):
    before = cli.stderr.count("Serving") if (cli.folder / "stderr.txt").exists() else 0
    process = cli.start("up", *flags)
    wait_until(lambda: cli.stderr.count("Serving") > before)
    return process, (cli.folder / ".headrace" / "redis" / "url").read_text().strip()


class Cluster:
    def __init__(self, cli, url, tables, *, groups, spare=0):
        self.cli, self.url, self.workers = cli, url, {}
        write_config(cli.folder, tables, groups=groups)
        self.start("beat", "beat")
        self.start("maintenance", "worker", "--maintenance")
        for group in range(groups + spare):
            self.start(group, "worker", "--group", group)
        self.client = headrace.connect(url)
        wait_until(
            lambda: sum(bool(table["table"]) for table in self.figures()["tables"]) == len(tables)
        )
        wait_until(lambda: self.live_groups() == list(range(groups + spare)))

    def start(self, name, *command):
        flags = ["--redis", self.url, "--state-dir", f"machine-{name}"]
        self.workers[name] = psutil.Process(self.cli.start(*command, *flags).pid)

    def processes_of(self, name):
        return [self.workers[name], *self.workers[name].children(recursive=True)]

    def kill(self, name):
        for process in self.processes_of(name):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def figures(self):
        return read_status(connect(self.url), connect(self.url, as_text=False))

    def live_groups(self):
        return [group["group"] for group in self.figures()["groups"] if group["is_live"]]

    def routing(self, table):
        return next((t["routing"] for t in self.figures()["tables"] if t["name"] == table), None)

    def path(self, table):
        return self.cli.folder / "lake" / table

    def indexed_shards(self, group):
        folders = self.cli.folder.glob(f"machine-{group}/group{group}/index/*/shard*")
        return {int(folder.name.removeprefix("shard")) for folder in folders}


class Producer:
    """Pushes seeded changes to its own range of keys, and applies them to a model."""

    def __init__(self, client, table, seed, keys=200):
        self._client, self._table, self._random = client, table, random.Random(seed)
        self._keys = range(seed * keys, (seed + 1) * keys)
        self.model, self.pushes = Model(["id", "v", "w"]), 0

    def push(self, operation=None):
        """Return the receipt, and the counts that it must give."""
        self.pushes += 1
        operation = operation or self._random.choice(["upsert", "upsert", "patch", "delete"])
        fields = {"upsert": {"v": self.pushes, "w": 0}, "patch": {"w": self.pushes}, "delete": {}}
        rows = [{"id": key, **fields[operation]} for key in self._random.choices(self._keys, k=40)]
        return getattr(self._client, operation)(self._table, rows), self.model.apply(
            operation, rows
        )

    @contextmanager
    def pushing(self):
        """Yield a list of what `push` returns, which grows in the background."""
        sent, has_ended = [], threading.Event()

        def run():
            while not has_ended.is_set():
                sent.extend(self.push() for _ in range(3))
                sent[-1][0].wait(120)

        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(run)
            try:
                yield sent
            finally:
                has_ended.set()
            running.result()
