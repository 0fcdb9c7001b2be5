"""Faults of the network and of the clocks."""

from contextlib import contextmanager

from campaign.faults.kinds import fault
from campaign.tables import MIRRORED, TOPIC


def both_ways(hosts, others):
    return [link for a in hosts for b in others for link in ((a, b), (b, a))]


@contextmanager
def troubled(scene, links, delay_seconds=None):
    with scene.cluster.site.network.troubled(links, delay_seconds) as struck:
        scene.load.wait(struck, f"a packet between {[(a and a.name, b.name) for a, b in links]}")
        yield


def _servers(scene):
    cluster = scene.cluster
    sources = [server.host for server in (cluster.database, cluster.broker) if server]
    return [*cluster.redis.hosts, cluster.redis.sentinel, *cluster.lake.hosts, *sources]


def _some_parts(scene):
    return scene.chance.sample(scene.cluster.serving, scene.chance.choice([1, 1, 2, 3]))


@fault("partition parts from every server", 2, is_lasting=True)
def isolate(scene):
    with troubled(scene, both_ways(_some_parts(scene), _servers(scene))):
        yield


@fault("partition parts from Redis", 3, is_lasting=True)
def partition_from_redis(scene):
    with troubled(scene, both_ways(_some_parts(scene), scene.cluster.redis.hosts)):
        yield


@fault("partition parts from S3", 2, needs="s3", is_lasting=True)
def partition_from_s3(scene):
    with troubled(scene, both_ways(scene.cluster.workers, scene.cluster.lake.hosts)):
        yield


@fault("partition the readers from PostgreSQL", needs=MIRRORED, is_lasting=True)
def partition_from_postgres(scene):
    with troubled(scene, both_ways(scene.cluster.readers, [scene.cluster.database.host])):
        yield


@fault("partition the workers from Kafka", needs=TOPIC, is_lasting=True)
def partition_from_kafka(scene):
    with troubled(scene, both_ways(scene.cluster.workers, [scene.cluster.broker.host])):
        yield


@fault("partition one way, losing requests", 2, is_lasting=True)
def lose_requests(scene):
    senders = [*_some_parts(scene), *[None] * scene.chance.randrange(2)]
    with troubled(scene, [(a, b) for a in senders for b in _servers(scene)]):
        yield


@fault("partition one way, losing replies", 3, is_lasting=True)
def lose_replies(scene):
    parts = _some_parts(scene)
    with troubled(scene, [(a, b) for a in _servers(scene) for b in parts]):
        yield


@fault("delay packets", 3, is_lasting=True)
def delay(scene):
    links = both_ways(_some_parts(scene), _servers(scene))
    with troubled(scene, links, scene.chance.choice([0.01, 0.05, 0.3, 1.5])):
        yield


@fault("skew a clock", 4, may_overlap=True)
def skew(scene):
    """It stays wrong. S3 refuses a request whose time is 15 minutes out."""
    host = scene.chance.choice([*scene.cluster.parts.values(), *scene.cluster.redis.hosts])
    host.set_clock(scene.chance.choice([-1, 1]) * scene.chance.choice([2, 20, 120, 600]))


@fault("leap a clock by a month, and back", needs="disk", is_lasting=True)
def leap(scene):
    host = scene.cluster.parts[scene.chance.choice(["maintenance", "beat"])]
    host.set_clock(scene.chance.choice([-1, 1]) * 30 * 86_400)
    yield
    host.set_clock(0)
