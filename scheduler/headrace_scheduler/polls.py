"""Every landing folder is always due for a poll, unless one is waiting already."""

from headrace.cluster import names
from headrace.cluster.registry import Registry
from headrace.cluster.wakeups import Wakeups


def wake_polls(registry: Registry, wakeups: Wakeups) -> None:
    """A poll wakes the loader whenever files are owed, which also makes up for a lost task."""
    for table in registry.tables():
        wakeups.send(names.POLL, names.group_queue(0), table.name)
