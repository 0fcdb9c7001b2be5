"""Faults of Headrace's processes."""

import os
import resource
import signal
from contextlib import contextmanager, suppress

import psutil

from campaign.faults.kinds import fault
from campaign.tables import MIRRORED


def _run_by(host):
    """Return what a part's command runs, but for its reaper."""
    with suppress(psutil.NoSuchProcess):
        return [each for each in host.processes()[1:] if "reaper" not in str(each.cmdline())]


def holders(scene, role):
    """Return the hosts whose parts have a role just now."""
    parts = (scene.cluster.status() or {}).get("parts", ())
    return [scene.cluster.parts[part["host"]] for part in parts if part["role"] == role]


def _largest(scene):
    def find():
        with suppress(psutil.NoSuchProcess):
            found = _run_by(scene.chance.choice(_writers(scene))) or ()
            return max(found, key=lambda each: each.memory_info().rss, default=None)

    return scene.load.wait(find, "a process")


def _kill(scene, hosts):
    victim = scene.load.wait(lambda: _run_by(scene.chance.choice(hosts)), "a process")[0]
    with suppress(ProcessLookupError):
        os.killpg(victim.pid, signal.SIGKILL)
    with suppress(psutil.NoSuchProcess):  # It may be too young to lead a group.
        victim.kill()
    _await_death(scene, victim)


def _await_death(scene, victim):
    def is_dead():
        with suppress(psutil.NoSuchProcess):
            return victim.status() == psutil.STATUS_ZOMBIE
        return True

    scene.load.wait(is_dead, "a process to die")


@contextmanager
def frozen(scene, processes):
    victims = []

    def has_stopped_any():
        for victim in processes() or ():
            with suppress(psutil.NoSuchProcess):
                victim.suspend()
                victims.append(victim)
        return victims

    try:
        scene.load.wait(has_stopped_any, "a process to freeze")
        yield
    finally:
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.resume()


def _writers(scene):
    return [*scene.cluster.workers, scene.cluster.parts["maintenance"]]


@fault("kill a worker", 3, may_overlap=True)
def kill_a_worker(scene):
    _kill(scene, _writers(scene))


@fault("kill beat", may_overlap=True)
def kill_beat(scene):
    _kill(scene, [scene.cluster.parts["beat"]])


@fault("kill a reader", needs=MIRRORED, may_overlap=True)
def kill_a_reader(scene):
    _kill(scene, scene.cluster.readers)


@fault("kill the subscriber", may_overlap=True)
def kill_the_subscriber(scene):
    scene.cluster.parts["subscriber"].reboot()


@fault("kill the largest process, as for memory", 2, may_overlap=True)
def kill_for_memory(scene):
    victim = _largest(scene)
    with suppress(psutil.NoSuchProcess):
        victim.kill()
    _await_death(scene, victim)


@fault("refuse a worker more memory", 2, is_lasting=True)
def refuse_memory(scene):
    victim = _largest(scene)
    with suppress(psutil.NoSuchProcess):
        victim.rlimit(resource.RLIMIT_DATA, (1 << 20, resource.RLIM_INFINITY))
    yield
    with suppress(psutil.NoSuchProcess):
        victim.rlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)


@fault("freeze a part", 3, is_lasting=True)
def freeze_a_part(scene):
    host = scene.chance.choice([*_writers(scene), scene.cluster.parts["beat"]])
    with frozen(scene, lambda: _run_by(host)):
        yield


@fault("freeze a worker past its lease", 1.5)
def freeze_past_lease(scene):
    def serving():
        return len(hosts := set(holders(scene, "group"))) == 2 and list(hosts)

    # While the standby serves, only its group has a successor: the group's own worker.
    hosts, standby = scene.load.wait(serving, "two groups"), scene.cluster.parts["standby"]
    host = standby if standby in hosts else scene.chance.choice(hosts)
    with frozen(scene, lambda: _run_by(host)):
        scene.load.wait(lambda: host not in holders(scene, "group"), "a lease to lapse")
        scene.load.await_push()


@fault("freeze a reader past its lease", needs=MIRRORED)
def freeze_a_reader(scene):
    """PostgreSQL would keep the slot for the frozen reader for another half a minute."""
    database = scene.cluster.database
    sender = "FROM pg_stat_replication JOIN pg_replication_slots ON pid = active_pid"
    found = scene.load.wait(
        lambda: database.query(f"SELECT host(client_addr) {sender}"), "a reader"
    )
    (host,) = (host for host in scene.cluster.readers if host.address == found[0][0])
    with frozen(scene, lambda: _run_by(host)):
        database.query(
            f"SELECT pg_terminate_backend(pid) {sender} WHERE client_addr = '{host.address}'"
        )
        scene.load.await_progress([MIRRORED])
