import subprocess
from contextlib import suppress

from redis import RedisError

from headrace.cli import embedded_redis
from headrace.cluster.connection import connect
from support.processes import wait_until


class RedisServer:
    """A real server on loopback, apart from any that the command under test starts."""

    def __init__(self, folder):
        part, self.url = embedded_redis.prepare(folder)
        self._process = subprocess.Popen(part.command, stdout=subprocess.DEVNULL)
        self.client = connect(self.url)
        wait_until(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        with suppress(RedisError):
            return self.client.ping()
