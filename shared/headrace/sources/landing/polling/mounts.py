"""Which folders only this machine writes to, so that its kernel reports all their changes."""

import os
import re
from pathlib import Path

from headrace.storage.storage import is_within

_MOUNTS = Path("/proc/self/mounts")
_DISK_TYPES = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}


def is_on_own_disk(location: str) -> bool:
    """Where the system does not list its mounts, no folder is known to be."""
    if not _MOUNTS.exists():
        return False
    fields = (os.fsdecode(line).split(" ") for line in _MOUNTS.read_bytes().splitlines())
    types = {_unescape(point): kind for _, point, kind, *_ in fields}
    folder = os.path.realpath(location)
    holder = max((point for point in types if is_within(folder, point)), key=len, default="")
    mounts = [holder, *(point for point in types if is_within(point, folder))]
    return all(types.get(point) in _DISK_TYPES for point in mounts)


def _unescape(point: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), point)
