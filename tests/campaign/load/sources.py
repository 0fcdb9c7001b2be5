"""The application behind the database, and the one behind the topic.

Neither remembers what it wrote, since it cannot always know. The servers are asked afterwards.
"""

import json
import re
from contextlib import suppress
from typing import NamedTuple

import psycopg
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import NewTopic

from campaign.tables import PARTITIONS, TOPIC
from support.processes import wait_until

_CHANGE = re.compile(
    r"table public.accounts: (\w+):(?: old-key: id\[bigint]:(\d+) new-tuple:)?(.*)"
)
_ROW = re.compile(r" id\[bigint]:(\d+)(?: v\[text]:'(.*?)')?")
_STATEMENTS = {
    "INSERT INTO accounts VALUES ({0}, '{2}') ON CONFLICT (id) DO UPDATE SET v = '{2}'": 70,
    "DELETE FROM accounts WHERE id = {0}": 20,
    "UPDATE accounts SET id = {1} WHERE id = {0} AND {1} NOT IN (SELECT id FROM accounts)": 10,
    "TRUNCATE accounts": 0.1,
}


class Change(NamedTuple):
    """Its transaction's commit record lies between `after_lsn` and `end_lsn`."""

    after_lsn: int
    end_lsn: int
    ordinal: int
    operations: list


class DatabaseWriter:
    def __init__(self, database):
        self._database, self._count = database, 0
        database.insist("CREATE TABLE accounts (id bigint PRIMARY KEY, v text)")
        database.insist("SELECT pg_create_logical_replication_slot('judge', 'test_decoding')")
        database.insist("INSERT INTO accounts SELECT n, 'first' FROM generate_series(0, 199) n")

    def step(self, chance, *, is_ending=False):
        with suppress(psycopg.OperationalError), self._database.connect() as connection:
            for _ in range(chance.randint(1, 3) * (not is_ending)):
                self._count += 1
                chosen = chance.choices(list(_STATEMENTS), _STATEMENTS.values(), k=6)
                with connection.transaction(force_rollback=chance.random() < 0.1):
                    for statement in chosen:
                        keys = chance.sample(range(300), 2)
                        connection.execute(statement.format(*keys, f"change {self._count}"))

    def changes(self):
        """Return what PostgreSQL's own decoder says has been committed."""
        asking = "SELECT lsn - '0/0', data FROM pg_logical_slot_peek_changes('judge', NULL, NULL)"
        found, pending, last = [], [], 0
        for lsn, text in self._database.insist(asking):
            if change := _CHANGE.match(text):
                pending.append(_operations(*change.groups()))
                last = int(lsn)
            elif text.startswith("COMMIT"):
                found += [Change(last, int(lsn), *each) for each in enumerate(pending)]
                pending = []
        return found


def _operations(kind, old_key, row):
    if kind == "TRUNCATE":
        return [("truncate", [])]
    key, value = _ROW.match(row).groups()
    moved = [("delete", [{"id": int(old_key)}])] if old_key else []
    return [*moved, ("delete" if kind == "DELETE" else "upsert", [{"id": int(key), "v": value}])]


class TopicWriter:
    def __init__(self, broker):
        self._broker = broker
        wait_until(broker.is_ready, 120)
        broker.admin.create_topics([NewTopic(TOPIC, PARTITIONS, 1)])[TOPIC].result()
        self._producer = Producer(broker.settings)

    def step(self, chance, *, is_ending=False):
        """Return whether any message is still on its way."""
        for key in chance.choices(range(200), k=15 * (not is_ending)):
            row = {"id": key, "clicks": chance.randint(1, 9), "region": chance.choice("ew")}
            value = json.dumps(row) if chance.random() < 0.9 else None
            self._producer.produce(TOPIC, value, json.dumps({"id": key}))
        return self._producer.flush(0.2) > 0

    def messages(self):
        """Return each partition's operations, by offset."""
        own = {"group.id": "judge", "enable.partition.eof": True, "enable.auto.commit": False}
        consumer, found = Consumer(self._broker.settings | own), [[] for _ in range(PARTITIONS)]
        consumer.assign([TopicPartition(TOPIC, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
        ended = set()
        while len(ended) < PARTITIONS:
            if error := (message := consumer.poll(60)).error():
                assert error.code() == KafkaError._PARTITION_EOF, error
                ended.add(message.partition())
                continue
            assert message.offset() == len(found[message.partition()])
            operation = "upsert" if message.value() else "delete"
            row = json.loads(message.value() or message.key())
            found[message.partition()].append((operation, [row]))
        consumer.close()
        return found
