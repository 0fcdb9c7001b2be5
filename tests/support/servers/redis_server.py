import resource
import shutil
import subprocess
from contextlib import suppress

from redis import RedisError

from headrace.cluster.core.transport.connection import connect
from headrace.service.supervision import embedded_redis
from support.processes import wait_until


class RedisServer:
    """A real server on loopback, apart from any that the command under test starts."""

    def __init__(self, folder):
        self._part, self.url = embedded_redis.prepare(folder)
        self._data = folder / "redis" / "appendonlydir"
        self.client = connect(self.url)
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._part.command, stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def back_up(self):
        self.client.ping()  # What came before is now in the file.
        shutil.copytree(self._data, self._data.with_name("backup"), dirs_exist_ok=True)

    def roll_back(self):
        """Restart, having lost all that came after the backup."""
        self.stop()
        shutil.rmtree(self._data)
        shutil.copytree(self._data.with_name("backup"), self._data)
        self.start()

    def fill_disk(self):
        """From now on its append-only file cannot grow."""
        # Python ignores the signal for this, and so does a server that is started without a reset.
        self.stop()
        self._process = subprocess.Popen(
            self._part.command, stdout=subprocess.DEVNULL, restore_signals=False
        )
        wait_until(self._answers)
        resource.prlimit(self._process.pid, resource.RLIMIT_FSIZE, (1, 1))
        with suppress(RedisError):
            self.client.set("first", "write")

    def _answers(self):
        with suppress(RedisError):
            return self.client.ping()
