"""Headrace's parts, each on a host of its own, and the servers that they use."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import polars as pl
from redis import RedisError

import headrace
from campaign.site.disk import write_durably
from campaign.site.redis import RedisPair
from campaign.site.sources import Broker, Database
from campaign.tables import LARGE_KEYS, MIRRORED, OPTIONS, TOPIC
from headrace.cluster.status import StatusReader
from support.cluster import config_text
from support.processes import DEFAULT_INSTALL, wait_until
from support.released import Released

LEASE_SECONDS = 4
_COMMANDS = {
    "beat": "beat",
    "worker-0": "worker --group 0",
    "worker-1": "worker --group 1",
    "maintenance": "worker --maintenance",
    "standby": "worker --standby",
}
_CREATE = """
import json, polars as pl
path, rows, keywords = sys.argv[1], pl.read_parquet(sys.argv[2]), json.loads(sys.argv[3])
table = Table.create(path, key="id", schema=rows.to_arrow().schema, **keywords)
table.upsert(rows)
"""


def first_rows(spec):
    """Return the rows that a table has before the cluster starts."""
    count = LARGE_KEYS if spec.name == "large" else 0
    rows = [{"id": key, "seq": 0, "v": "first", "w": None} for key in range(count)]
    return pl.DataFrame(rows, spec.schema)


class Cluster:
    def __init__(self, site, lake, specs, kafka_programs, without):
        self.site, self.lake, self.specs = site, lake, {spec.name: spec for spec in specs}
        self.broker = Broker(site, kafka_programs) if TOPIC in self.specs else None
        self.database = Database(site) if MIRRORED in self.specs else None
        self.redis = RedisPair(site)
        self._released = Released(site.folder / "released")
        self._commands = _COMMANDS | dict.fromkeys(
            ["reader-a", "reader-b"] * bool(self.database), "reader"
        )
        names = [*self._commands, "subscriber", "operator"]
        self.parts = {name: site.host(name, has_lake=lake.is_local) for name in names}
        self._environment = lake.environment | {
            "CAMPAIGN_CONTROL": site.control,
            "CAMPAIGN_LAKE": lake.url(""),
            "CAMPAIGN_WITHOUT": without,
            "HEADRACE_LEASE_SECONDS": LEASE_SECONDS,
            "HEADRACE_KAFKA_ENABLE_METRICS_PUSH": "false",
            "OPENBLAS_NUM_THREADS": 1,
        }
        self.client, self._status = headrace.connect(self.redis.url), StatusReader(self.redis.url)
        self.options = {name: OPTIONS | spec.options for name, spec in self.specs.items()}
        self.is_upgraded, self.more_config = threading.Event(), {}

    @property
    def workers(self):
        return [self.parts[name] for name in ("worker-0", "worker-1", "standby")]

    @property
    def readers(self):
        return [host for name, host in self.parts.items() if name.startswith("reader")]

    @property
    def serving(self):
        return [self.parts[name] for name in self._commands]

    def url(self, table):
        return self.lake.url(self.specs[table].path)

    def status(self):
        """Return None while Redis is unreachable."""
        with suppress(headrace.ServiceError, RedisError):
            return self._status.read()

    def start_released(self):
        """It cannot keep what it deletes for the judge, so it does not vacuum."""
        for spec in self.specs.values():
            options = self.options[spec.name] | {"auto_vacuum": not spec.is_released}
            if spec.file:
                self.lake.make_folder(f"landing/{spec.name}")
            if spec.is_released:
                first_rows(spec).write_parquet(rows := self.site.folder / "first.parquet")
                keywords = json.dumps(spec.definition | {"options": options})
                self._released.run(_CREATE, self.url(spec.name), rows, keywords)
            elif spec.name != MIRRORED:
                schema = pl.DataFrame(schema=spec.schema).select(spec.columns).to_arrow().schema
                path = self.url(spec.name)
                headrace.Table.create(path, "id", schema=schema, options=options, **spec.definition)
        released = [spec for spec in self.specs.values() if spec.is_released]
        self._write_config({"groups": 2, "tables": {s.name: self._section(s) for s in released}})
        for name, command in _COMMANDS.items():
            self.run(name, *command.split(), is_released=True)

    def upgrade(self, chance):
        """Replace the parts one by one, while the others and the producers go on."""
        for options in self.options.values():
            options |= {"auto_vacuum": True, "max_poll_interval": 2}
        self.reconfigure()
        for name in chance.sample(list(self._commands), len(self._commands)):
            if name in _COMMANDS and chance.random() < 0.5:
                self.parts[name].stop()
            self.run(name, *self._commands[name].split())
            time.sleep(chance.uniform(0, 2))
        followed = [self.url(name) for name, spec in self.specs.items() if spec.is_followed]
        following = ["--follow", "--name", "s", "--syncpoint-interval", "2s"]
        self.run("subscriber", "changes", *followed, *following)
        self.is_upgraded.set()
        wait_until(lambda: len((self.status() or {}).get("tables", ())) == len(self.specs), 120)

    def run(self, name, *arguments, is_released=False, restarts=True):
        own = self._released.python_path if is_released else os.environ.get("PYTHONPATH")
        paths = [str(Path(__file__).with_name("planted")), own, DEFAULT_INSTALL]
        environment = self._environment | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            # Release 0.1 knows no sentinels.
            "HEADRACE_REDIS_URL": self.redis.first_url if is_released else self.redis.url,
            "CAMPAIGN_IS_RELEASED": "yes" * is_released,
        }
        command = [sys.executable, "-m", "headrace", *arguments]
        self.parts[name].run(command, environment, restarts=restarts)

    def reconfigure(self):
        """Write `headrace.toml` anew, wherever it is read."""
        tables = {
            name: self._section(spec) | {"options": self.options[name]}
            for name, spec in self.specs.items()
            if name != MIRRORED
        }
        sources = {TOPIC: {"url": f"kafka://{self.broker.address}/{TOPIC}"}} if self.broker else {}
        if self.database:
            section = self.specs[MIRRORED].definition | {"options": self.options[MIRRORED]}
            sources["shop"] = {"url": self.database.url, "path": self.lake.url("shop")}
            sources["shop"]["per_table"] = {'"public.accounts"': section}
        self._write_config({"groups": 2, "tables": tables | self.more_config, "sources": sources})

    def _section(self, spec):
        section = {"path": self.url(spec.name), "key": "id"}
        section |= {"landing": self.lake.url(f"landing/{spec.name}")} if spec.file else {}
        return section | ({"mode": spec.mode} if spec.mode != "upsert" else {})

    def _write_config(self, settings):
        for host in (self.parts["beat"], *self.readers):
            write_durably(host.disk.path / "headrace.toml", config_text(settings).encode())
