"""What is in Redis: other releases share it, and its files can be damaged."""

import json
import random

import pytest

import headrace
from headrace.cluster.core import names, records
from headrace.cluster.core.fills import RedisFillStore
from headrace.cluster.core.transport.connection import connect
from headrace.cluster.inbox.inbox import Inbox
from headrace.inputs import batch_bytes
from support.readers import values
from support.tables import rows

STREAM, ROWS, _ = names.inbox_keys("t")


def with_more(stored):
    return json.dumps(json.loads(stored) | {"priority": 1})


def test_a_flipped_bit_in_a_waiting_push_refuses_it_and_blocks_no_other(rig, path):
    rig, chance = rig(), random.Random(1)
    redis = connect(rig.server.url, as_text=False)
    damaged = [rig.client.upsert("t", rows(range(100), v="damaged")) for _ in range(200)]
    for number, (entry, content) in enumerate(sorted(redis.hgetall(ROWS).items())):
        # The first hundred take each bit of the end, where the checksum and Arrow's marker are.
        bit = number if number < 100 else chance.randrange(8 * len(content))
        redis.hset(ROWS, entry, (int.from_bytes(content) ^ 1 << bit).to_bytes(len(content)))
    rig.client.upsert("t", rows([1], v="sound"))

    rig.drain()

    assert values(path) == {1: "sound"}
    for receipt in damaged:
        with pytest.raises(headrace.InvalidInput, match="fails its checksum; send it again"):
            receipt.wait(0)
    assert len(rig.rejects()) == len(damaged)


@pytest.mark.parametrize("key", [names.registration_key("t"), names.routing_key("t")])
def test_a_producer_refuses_an_unknown_member_by_name(rig, key):
    rig = rig()
    rig.server.client.set(key, with_more(rig.server.client.get(key)))

    with pytest.raises(headrace.ServiceError, match=r"member 'priority'.*upgrade Headrace"):
        rig.client.upsert("t", rows([1]))


def test_unknown_members_of_a_migration_and_a_fill_are_refused_by_name(rig):
    rig = rig(2)
    redis = rig.server.client
    rig.wait(rig.client.upsert("t", rows([1])))
    rig.client.execute_migration(rig.client.calculate_plan(2, 1), wait=False)
    redis.set(names.MIGRATION, with_more(redis.get(names.MIGRATION)))
    for place, fill in redis.hgetall(names.fills_key("t")).items():
        redis.hset(names.fills_key("t"), place, with_more(fill))

    for read in rig.client.get_progress, RedisFillStore(redis, "t").read_all:
        with pytest.raises(headrace.ServiceError, match="member 'priority'"):
            read()


@pytest.mark.parametrize("module", [records, batch_bytes], ids=["header", "rows"])
def test_a_push_with_an_unknown_member_is_refused_by_name_and_left_in_place(
    rig, monkeypatch, module
):
    rig = rig()
    with monkeypatch.context() as later:
        later.setattr(module, "json", LaterJson)
        rig.client.upsert("t", rows([1]))

    assert "member 'priority'" in rig.groups[0].drain("t")
    assert (rig.server.client.xlen(STREAM), rig.table.version) == (1, None)


class LaterJson:
    loads = json.loads

    @staticmethod
    def dumps(fields):
        return json.dumps(fields | {"priority": 1})


def test_an_error_keeps_its_stored_name_when_its_class_is_renamed(rig, request):
    rig = rig()
    request.addfinalizer(lambda: setattr(headrace.MissingColumn, "__name__", "MissingColumn"))
    headrace.MissingColumn.__name__ = "AbsentColumn"
    receipt = rig.client.upsert("t", [{"v": 1}])

    rig.drain()

    outcome = json.loads(Inbox(rig.server.client, "t").await_outcome(receipt.id, 1))
    assert outcome["error"][0] == "MissingColumn"
    with pytest.raises(headrace.MissingColumn):
        receipt.wait(0)
