"""Redis as it runs in production: a master, its replica and a sentinel, each on its own host."""

import shutil
from contextlib import suppress
from functools import partial

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from support.processes import wait_until

_SERVER = (
    "redis-server --protected-mode no --appendonly yes --repl-diskless-sync-delay 0 "
    "--repl-timeout 5 --repl-ping-replica-period 1 --save"
)
_SENTINEL = """
protected-mode no
sentinel monitor main {master} 6379 1
sentinel down-after-milliseconds main 2000
sentinel failover-timeout main 3000
"""


def client_of(host, port=6379):
    quick = {"socket_timeout": 2, "socket_connect_timeout": 1, "retry": Retry(NoBackoff(), 0)}
    return Redis(host.address, port, decode_responses=True, **quick)


class RedisPair:
    def __init__(self, site):
        self.hosts = [site.host("redis-a"), site.host("redis-b")]
        self.sentinel = site.host("sentinel", has_clock=False)
        self.url = f"sentinel://{self.sentinel.address}:26379/main/0"
        self.first_url = f"redis://{self.hosts[0].address}:6379/0"
        self._asking = client_of(self.sentinel, 26379)
        settings = _SENTINEL.format(master=self.hosts[0].address)
        self._master = self.hosts[0]
        for host in self.hosts:
            host.run(partial(self._command, host))
        wait_until(self.is_replicating)
        (self.sentinel.disk.path / "sentinel.conf").write_text(settings)
        self.sentinel.run(["redis-server", "sentinel.conf", "--sentinel"])

    @property
    def master(self):
        """As the sentinel last said."""
        with suppress(RedisError):
            address, _ = self._asking.sentinel_get_master_addr_by_name("main", True)
            self._master = next(host for host in self.hosts if host.address == address)
        return self._master

    def is_replicating(self):
        master = self.master
        (replica,) = (host for host in self.hosts if host is not master)
        with suppress(RedisError):
            return client_of(replica).info("replication").get("master_link_status") == "up"

    def has_begun_failover(self):
        with suppress(RedisError):
            return self._asking.execute_command("SENTINEL", "FAILOVER", "main")

    def _command(self, host):
        if host.has_failed:  # A power cut can damage its files, and then an operator deletes them.
            shutil.rmtree(host.disk.path / "appendonlydir", ignore_errors=True)
        following = [] if (master := self.master) is host else ["--replicaof", master.address, 6379]
        return [*_SERVER.split(), "", *following]
