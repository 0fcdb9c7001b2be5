"""A disk: a real ext4 file system in a file of its own."""

import errno
import fcntl
import os
import struct
import subprocess
from contextlib import contextmanager

from support.processes import wait_until

# Nothing reaches the file before it is synced, or before the kernel's own writeback after 30 s.
_OPTIONS = "loop,noatime,data=writeback,noauto_da_alloc,commit=600,noinit_itable"
_SHUTDOWN, _WITHOUT_FLUSH = 0x8004587D, 2
_BYTES = 4 << 30


class Disk:
    def __init__(self, image, path):
        self._image, self.path = image, path
        with image.open("wb") as file:
            file.truncate(_BYTES)
        subprocess.run(["mkfs.ext4", "-q", "-m0", "-Elazy_journal_init", image], check=True)
        path.mkdir()
        self.mount()

    def mount(self):
        subprocess.run(["mount", "-o", _OPTIONS, self._image, self.path], check=True)

    def lose_power(self):
        """The file system stops at once, and writes neither its cached data nor its journal."""
        folder = os.open(self.path, os.O_RDONLY)
        fcntl.ioctl(folder, _SHUTDOWN, struct.pack("I", _WITHOUT_FLUSH))
        os.close(folder)

    def remount(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)
        # A dying process, or a host that is just starting, may still hold the old mount.
        wait_until(lambda: not subprocess.check_output(["losetup", "-j", self._image]))
        self.mount()

    @contextmanager
    def full(self):
        """Yield a function that takes whatever has been freed since."""
        with (self.path / "ballast").open("wb") as file:

            def fill():
                for shift in range(30, 11, -3):
                    while _has_grown(file, 1 << shift):
                        pass

            try:
                wait_until(lambda: fill() or os.statvfs(self.path).f_bavail < 8)
                yield fill
            finally:
                file.truncate(0)
                os.fsync(file.fileno())  # The journal has to commit before the space is free.


def write_durably(path, content):
    """The file appears whole, and outlasts a power cut."""
    with (staged := path.with_name(".staged")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    staged.rename(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _has_grown(file, size):
    try:
        os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        return False
    return True
