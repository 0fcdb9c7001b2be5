"""A topic of a test's own, on a broker that the tests of one worker share."""

import json
import uuid
from contextlib import suppress

import pytest
from confluent_kafka import IsolationLevel, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic, OffsetSpec

from support.processes import wait_until
from support.servers.kafka import can_run_kafka, fetch_programs, running_kafka, running_registry

on_the_kafka_worker = pytest.mark.xdist_group("kafka")


@pytest.fixture(scope="session")
def kafka_programs(tmp_path_factory):
    if not can_run_kafka():
        pytest.skip("needs Java, Maven and openssl.")
    return fetch_programs(tmp_path_factory.mktemp("kafka_programs"))


@pytest.fixture(scope="session")
def kafka(kafka_programs, tmp_path_factory):
    with running_kafka(kafka_programs, tmp_path_factory.mktemp("kafka")) as server:
        yield server


@pytest.fixture(scope="session")
def registry(kafka_programs, tmp_path_factory):
    with running_registry(kafka_programs, tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture
def topic(kafka):
    return Topic(kafka)


class Topic:
    def __init__(self, kafka, partitions=3, name=None, **settings):
        self.kafka, self.name = kafka, name or f"topic-{uuid.uuid4().hex[:8]}"
        self.url, self.partitions = f"kafka://{kafka.address}/{self.name}", partitions
        self._settings = {name.replace("_", "."): value for name, value in settings.items()}
        self.create()

    def create(self):
        wanted = NewTopic(self.name, self.partitions, 1, config=self._settings)
        self.kafka.admin.create_topics([wanted])[self.name].result()
        wait_until(self.ends)
        self.producer = self.new_producer()

    def delete(self):
        self.kafka.admin.delete_topics([self.name])[self.name].result()

    def new_producer(self, **settings):
        own = {"linger.ms": 1, "enable.idempotence": True} | settings
        producer = Producer(self.kafka.client_settings(**own))
        producer.list_topics(self.name, 30)
        return producer

    def transactional(self):
        producer = self.new_producer(**{"transactional.id": uuid.uuid4().hex})
        producer.init_transactions(60)
        return producer

    def has_open_transaction(self):
        """A transaction has ended for its producer before the broker has written its markers."""
        asked = {TopicPartition(self.name, n): OffsetSpec.latest() for n in range(self.partitions)}
        stable, latest = (
            [
                each.result().offset
                for each in self.kafka.admin.list_offsets(asked, isolation_level=level).values()
            ]
            for level in (IsolationLevel.READ_COMMITTED, IsolationLevel.READ_UNCOMMITTED)
        )
        return stable != latest

    def grow_to(self, partitions):
        self.kafka.admin.create_partitions([NewPartitions(self.name, partitions)])[
            self.name
        ].result()
        self.partitions = partitions
        wait_until(self.ends)
        self.producer = self.new_producer()

    def delete_before(self, offset, partition=0):
        (done,) = self.kafka.admin.delete_records(
            [TopicPartition(self.name, partition, offset)]
        ).values()
        done.result()

    def ends(self):
        asked = {TopicPartition(self.name, n): OffsetSpec.latest() for n in range(self.partitions)}
        with suppress(KafkaException):
            self.kafka.admin.list_topics(self.name, 30)
            return [each.result().offset for each in self.kafka.admin.list_offsets(asked).values()]

    def send(self, *messages, by=None, **keywords):
        """Each is a value, or a key and a value. Without a key, it goes to partition 0."""
        producer, failures = by or self.producer, []
        for message in messages:
            key, value = message if isinstance(message, tuple) else (None, message)
            place = {"partition": 0} if key is None else {}
            producer.produce(
                self.name,
                encoded(value),
                encoded(key),
                on_delivery=lambda error, _: error and failures.append(error),
                **place | keywords,
            )
        assert (producer.flush(90), failures) == (0, [])


def encoded(content):
    return content if content is None or isinstance(content, bytes | str) else json.dumps(content)


def event(operation, row, table="orders", lsn=1):
    images = {"before": row, "after": None} if operation == "d" else {"before": None, "after": row}
    return images | {"source": {"db": "shop", "table": table, "lsn": lsn}, "op": operation}
