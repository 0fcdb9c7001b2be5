"""Running the real command, and waiting for what it does."""

import json
import os
import random
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

MARKER = "TEST_RUN_MARKER"
DEFAULT_INSTALL = str(Path(__file__).with_name("default_install"))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        time.sleep(0.02)
    return found


def free_port():
    """The system hands the ports from 32768 to clients, so one of those may be taken meanwhile."""
    for port in random.sample(range(20_000, 32_768), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("No port is free.")


class Headrace:
    def __init__(self, folder, python_path=None):
        self.folder, self.python_path = folder, python_path
        # Every descendant inherits it, which finds orphans whoever their parent has become.
        self._marker = uuid.uuid4().hex
        self._started = []

    def __call__(self, *arguments, status=0):
        done = subprocess.run(**self._call(arguments), capture_output=True, text=True, timeout=200)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)

    def error(self, *arguments, status=1):
        """Return the one line with which a command fails."""
        done = self(*arguments, status=status)
        assert done.stdout == ""
        (line,) = done.stderr.splitlines()
        return line

    def start(self, *arguments):
        with (self.folder / "stderr.txt").open("a") as stderr:
            process = subprocess.Popen(
                **self._call(arguments), stdout=subprocess.PIPE, stderr=stderr, text=True
            )
        self._started.append(process)
        return process

    @property
    def stderr(self):
        return (self.folder / "stderr.txt").read_text()

    def processes(self, containing=""):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self._is_ours(process) and containing in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def end_all(self):
        """Return the processes that were left without a running command to own them."""
        for process in self._started:
            process.kill()
            process.wait()
            process.stdout.close()
        with suppress(AssertionError):
            wait_until(lambda: not self.processes(), seconds=10)
        left = self.processes()
        described = [process.cmdline() for process in left]
        for process in left:
            process.kill()
        return described

    def _is_ours(self, process):
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        # Redis overwrites its environment with its title, but it works in our folder.
        if "-server" in process.name():
            return process.cwd().startswith(os.path.realpath(self.folder) + os.sep)
        return process.environ().get(MARKER) == self._marker

    def _call(self, arguments):
        paths = filter(None, [self.python_path, os.environ.get("PYTHONPATH"), DEFAULT_INSTALL])
        # Headrace does this itself, but not the released one, nor before a `sitecustomize`.
        quick = {"PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"}
        return {
            "args": [sys.executable, "-m", "headrace", *map(str, arguments)],
            "cwd": self.folder,
            "env": {**os.environ, **quick, MARKER: self._marker},
        }
