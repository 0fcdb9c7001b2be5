"""Faults of Redis, S3, PostgreSQL and Kafka."""

import shutil
from contextlib import suppress

from redis import RedisError

from campaign.faults.kinds import fault
from campaign.faults.network import both_ways, troubled
from campaign.faults.processes import frozen
from campaign.site.host import without_power
from campaign.site.redis import client_of
from campaign.tables import MIRRORED, TOPIC


def _sound_master(scene):
    scene.load.wait(scene.cluster.redis.is_replicating, "Redis to replicate")
    return scene.cluster.redis.master


def _await_failover(scene, old):
    scene.load.wait(lambda: scene.cluster.redis.master is not old, "a failover")


def _answer(host, *command):
    with suppress(RedisError):
        return client_of(host).execute_command(*command)


def _restart(scene, server):
    server.host.reboot()
    scene.load.wait(server.is_ready, f"{server.host.name} to start")


@fault("restart Redis", may_overlap=True)
def restart_redis(scene):
    scene.cluster.redis.master.reboot()


@fault("restart the sentinel")
def restart_the_sentinel(scene):
    _sound_master(scene)
    with scene.cluster.redis.sentinel.off():
        scene.load.pause(scene.chance.uniform(0, 2))


@fault("cut the power of Redis")
def cut_power_of_redis(scene):
    with without_power(scene.cluster.redis.hosts):
        pass


@fault("roll Redis back")
def roll_redis_back(scene):
    master = _sound_master(scene)
    data, backup = master.disk.path / "appendonlydir", master.disk.path / "backup"
    with frozen(scene, master.processes):
        shutil.copytree(data, backup)
    scene.load.await_push()
    with master.off():
        shutil.rmtree(data)
        backup.rename(data)


@fault("wipe Redis")
def wipe_redis(scene):
    scene.load.wait(lambda: _answer(scene.cluster.redis.master, "FLUSHALL"), "a wipe")


@fault("fill Redis's disk", is_lasting=True)
def fill_redis_disk(scene):
    with (master := _sound_master(scene)).disk.full():
        scene.load.wait(lambda: not _answer(master, "PING"), "Redis to refuse")
        yield


@fault("fail Redis over on request")
def fail_over(scene):
    old = _sound_master(scene)
    redis = scene.cluster.redis
    scene.load.wait(lambda: redis.master is not old or redis.has_begun_failover(), "a failover")
    _await_failover(scene, old)


@fault("fail Redis over as its master dies")
def kill_the_master(scene):
    with (old := _sound_master(scene)).off():
        _await_failover(scene, old)


@fault("fail Redis over while its master goes on")
def split_the_brain(scene):
    """The old master takes pushes and renews leases, until the sentinel reaches it again."""
    redis, old = scene.cluster.redis, _sound_master(scene)
    others = [host for host in (*redis.hosts, redis.sentinel) if host is not old]
    with troubled(scene, both_ways([old], others)):
        _await_failover(scene, old)
        scene.load.pause(scene.chance.uniform(0, 3))


@fault("freeze S3", needs="s3", is_lasting=True)
def freeze_s3(scene):
    with frozen(scene, scene.cluster.lake.host.processes):
        yield


@fault("kill S3", 0.3, needs="s3")
def kill_s3(scene):
    _restart(scene, scene.cluster.lake)


@fault("kill PostgreSQL", needs=MIRRORED)
def kill_postgres(scene):
    """Its slots go back to where they were at its last checkpoint."""
    _restart(scene, scene.cluster.database)


@fault("kill Kafka", 0.4, needs=TOPIC)
def kill_kafka(scene):
    _restart(scene, scene.cluster.broker)


def _have_copied_again(scene, sql):
    def copies():
        found = (watch.positions(MIRRORED) or {}).get("postgres", ())
        return {at[2] if at and at[3] else None for at in found}

    watch, database = scene.load.watch, scene.cluster.database
    before = scene.load.wait(lambda: None not in (found := copies()) and found, "a finished copy")
    first = scene.load.wait(lambda: watch.look(MIRRORED), "a version")
    scene.load.wait(lambda: database.query(sql) is not None, "PostgreSQL to obey")
    scene.load.wait(
        lambda: (now := copies()) and now.isdisjoint({None, *before}), "a new copy", 0.3
    )
    scene.load.await_progress([MIRRORED])
    watch.copying.append(range(first, scene.load.wait(lambda: watch.look(MIRRORED), "a version")))


@fault("drop the mirror's slot", 0.5, needs=MIRRORED)
def drop_the_slot(scene):
    slots = "FROM pg_replication_slots WHERE plugin = 'pgoutput' AND NOT temporary"
    _have_copied_again(
        scene,
        f"SELECT pg_terminate_backend(active_pid, 2000) {slots};"
        f"SELECT pg_drop_replication_slot(slot_name) {slots}",
    )


@fault("rewrite the mirror's source table", 0.5, needs=MIRRORED)
def rewrite_the_source(scene):
    _have_copied_again(
        scene,
        "ALTER TABLE accounts DROP IF EXISTS luck, ADD luck float DEFAULT random()",
    )
