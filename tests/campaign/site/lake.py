"""Where the tables and the landing folders are: on a disk that the parts mount, or behind S3."""

import os
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from campaign.site.disk import write_durably
from campaign.site.host import without_power
from support.processes import wait_until
from support.servers.s3 import BUCKET, credentials, server_command, status_of


class DiskLake:
    """One file system for all the parts, as on a single machine or a file server."""

    is_local, hosts = True, ()

    def __init__(self, site):
        self.disk, self.root, self.environment = site.disk("lake"), site.folder / "lake", {}
        self.in_use = threading.RLock()  # The campaign's own threads keep out of a power cut.
        self._bind()

    def url(self, path):
        return str(self.root / path)

    def make_folder(self, path):
        (self.root / path).mkdir(parents=True)

    def has_landed(self, path, content):
        with self.in_use, suppress(OSError):
            write_durably(self.root / path, content)
            return True

    def copy(self, path, to):
        """Add a table's files to those that a folder has."""
        shutil.copytree(self.root / path, to, copy_function=_copy_if_new, dirs_exist_ok=True)

    @contextmanager
    def without_power(self, hosts):
        with self.in_use:
            subprocess.run(["umount", "--lazy", self.root], check=True)
            with without_power(hosts, [self.disk]):
                self._bind()
                yield

    def _bind(self):
        subprocess.run(["mount", "--bind", self.disk.path, self.root], check=True)


def _copy_if_new(source, target):
    return os.path.exists(target) or shutil.copyfile(source, target)


class S3Lake:
    """SeaweedFS on a host of its own."""

    is_local = False

    def __init__(self, site):
        self.host = host = site.host("s3", has_clock=False)
        self.hosts, self.in_use = [host], nullcontext()
        # The server names some sockets in /tmp by its ports.
        self._ports = random.sample(range(10_000, 20_000), 8)
        (site.folder / "s3-ports").write_text(" ".join(map(str, self._ports)))
        self._address = host.address, self._ports[0]
        self.environment = credentials(*self._address)
        os.environ |= self.environment
        host.run(server_command(host.disk.path, host.address, self._ports))
        wait_until(lambda: status_of(self._address, "PUT", f"/{BUCKET}") in (200, 409))
        wait_until(self.is_ready)
        self._store = S3Store(
            BUCKET,
            client_options={"allow_http": True, "timeout": timedelta(seconds=10)},
            retry_config={"max_retries": 1},
        )

    def is_ready(self):
        return status_of(self._address, "PUT", f"/{BUCKET}/ready", b"x" * 5000) == 200

    def url(self, path):
        return f"s3://{BUCKET}/{path}"

    def make_folder(self, path):
        pass

    def has_landed(self, path, content):
        """A second upload would give the object a new time, and so make it a new file."""
        with suppress(BaseError, OSError):
            with suppress(AlreadyExistsError):
                obstore.put(self._store, path, content, mode="create")
            return True

    def copy(self, path, to):
        def copy_if_new(listed):
            if not (target := to / listed["path"].removeprefix(f"{path}/")).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(obstore.get(self._store, listed["path"]).bytes())

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(copy_if_new, obstore.list(self._store, path).collect()))
