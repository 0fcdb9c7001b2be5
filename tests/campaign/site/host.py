"""Hosts. Each runs one command, with a network address, a disk, a name and a clock of its own."""

import os
import struct
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from campaign.site.disk import Disk
from campaign.site.network import MTU, ROUTER, Network, ip
from support.processes import wait_until

_HERE = Path(__file__).parent
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child"]


class Site:
    """All the hosts. They share only `control`, through which the campaign steers and watches."""

    def __init__(self, folder):
        self.folder, self.control, self.logs = folder, folder / "control", folder / "logs"
        self.hosts, self.network = {}, Network()
        for name in ("control/orders", "control/clocks", "logs", "images", "disks", "home", "lake"):
            (folder / name).mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder / "disks"], check=True)
        self.preload = self.control / "clock.so"
        compiling = ["cc", "-O2", "-shared", "-fPIC", "-o", self.preload, _HERE / "clock.c"]
        subprocess.run(compiling, check=True)

    def disk(self, name):
        return Disk(self.folder / "images" / name, self.folder / "disks" / name)

    def host(self, name, **traits):
        self.hosts[name] = Host(self, name, len(self.hosts) + 2, **traits)
        return self.hosts[name]

    def restart_what_has_ended(self):
        """As a service manager would. A part cannot start while Redis is unreachable."""
        for host in list(self.hosts.values()):
            host.restart_if_ended()


class Host:
    def __init__(self, site, name, number, *, has_lake=False, has_clock=True):
        self._site, self.name, self.disk = site, name, site.disk(name)
        self.address, self.link = f"127.7.0.{number}", f"host{number}"
        self.boots, self._init, self._command = 0, None, None
        self.has_failed = False  # Its command last ended by itself.
        self._switch = threading.Lock()
        self._clock = site.control / "clocks" / name
        self._clock.write_bytes(bytes(8))
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": site.folder / "home",
            "TMPDIR": site.folder / "home",
            "SITE": site.folder,
            "NAME": name,
            "ROUTER": ROUTER,
            "ADDRESS": self.address,
            "LINK": self.link,
            "MTU": MTU,
            "HAS_LAKE": "yes" * has_lake,
            "PRELOAD": site.preload if has_clock else "",
            "CLOCK_FILE": self._clock,
        }

    def run(self, command, environment=(), *, restarts=True):
        """The command may be a function, which is then asked at each boot."""
        with self.off():
            self._command, self._more, self._restarts = command, dict(environment), restarts

    def reboot(self):
        with self.off():
            pass

    def retire(self):
        with self.off():
            self._command = None

    @contextmanager
    def off(self):
        """Its peers hear nothing of its end, since its cable goes first."""
        with self._switch:
            self.unplug()
            self.has_failed = False
            for process in self.processes(with_init=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            if self._init:
                self._init.kill()
                self._init.wait()
            yield
            self._boot()

    def unplug(self):
        ip(f"link delete {self.link}", check=False)

    def restart_if_ended(self):
        if self._switch.acquire(blocking=False):
            try:
                if self._command and self._restarts and self.status is not None:
                    self.has_failed = True
                    self._boot()
            finally:
                self._switch.release()

    def stop(self):
        """Ask the command to end, and wait until it has."""
        self._restarts = False

        def has_ended():
            for command in self.processes()[:1]:
                with suppress(psutil.NoSuchProcess):
                    command.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._init.wait(30)
            return self.status is not None

        wait_until(has_ended, 90)

    @property
    def status(self):
        return self._init.poll()

    def processes(self, *, with_init=False):
        """The command comes first."""
        with suppress(psutil.NoSuchProcess):
            if self._init and self.status is None:
                return psutil.Process(self._init.pid).children(recursive=True)[not with_init :]
        return []

    def set_clock(self, ahead_seconds):
        with self._clock.open("r+b") as file:
            file.write(struct.pack("q", ahead_seconds))

    def outputs(self):
        return sorted(self._site.logs.glob(f"{self.name}.*.out"))

    def _boot(self):
        if self._command is None:
            return
        self.unplug()
        self.boots += 1
        command = self._command() if callable(self._command) else self._command
        environment = {name: str(v) for name, v in (self._environment | self._more).items()}
        with (
            (self._site.logs / f"{self.name}.{self.boots:05}.out").open("w") as output,
            (self._site.logs / f"{self.name}.log").open("a") as log,
        ):
            self._init = subprocess.Popen(
                [*_UNSHARE, "bash", _HERE / "boot", *map(str, command)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                start_new_session=True,
            )


@contextmanager
def without_power(hosts, more_disks=()):
    """Cut the power of some hosts at one moment. In the block, their disks are back."""
    disks = [*more_disks, *(host.disk for host in hosts)]
    with ExitStack() as switched_off:
        # Otherwise a process could still tell its peers that its disk has failed.
        for process in (each for host in hosts for each in host.processes()):
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        for disk in disks:
            disk.lose_power()
        for host in hosts:
            switched_off.enter_context(host.off())
        for disk in disks:
            disk.remount()
        yield
