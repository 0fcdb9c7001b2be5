"""A table that spans groups: one decodes the input, and the result is that of a single group."""

import json
import random

import pyarrow as pa
import pytest

from headrace.cluster.core import names
from headrace.cluster.inbox.pushes import DECODING_PUSH
from headrace.storage.storage import AFTER_READ, BEFORE_WRITE
from headrace.table.core.transaction import BEFORE_COMMIT
from headrace.table.write.writer import PLANNING
from support.files import drop
from support.landing import Landing
from support.readers import by_key, read_deltalake, values
from support.rig import Rig
from support.tables import counts, rows

COLUMNS = pa.schema(dict.fromkeys(["id", "v"], pa.int64()))


@pytest.fixture
def decoded():
    pushes = []
    DECODING_PUSH.enable(pushes.append)
    return pushes


def handoffs(path):
    return list(path.glob("_headrace/staging/*"))


def load(rig, order):
    rig.groups[0].poll("t")
    for number in order:
        assert rig.groups[number].load("t").endswith(" commits")


def test_three_groups_decode_each_push_once_and_leave_no_handoff(rig, path, decoded):
    rig = rig(3)
    receipts = [
        rig.client.upsert("t", rows(range(30), v=1), idempotency_key="first"),
        rig.client.patch("t", rows(range(20, 40), w="new")),
        rig.client.delete("t", rows([0, 99])),
    ]

    rig.drain()

    assert [counts(receipt.wait(0)) for receipt in receipts] == [
        {"inserted": 30},
        {"inserted": 10, "updated": 10},
        {"deleted": 1, "absent": 1},
    ]
    assert (len(decoded), len(values(path)), handoffs(path)) == (3, 39, [])
    assert rig.wait(rig.client.upsert("t", rows(range(30), v=1), idempotency_key="first")).repeated


def test_a_group_that_takes_a_handoff_does_not_open_the_file(rig, path, landing):
    rig, read = rig(3, [landing], options={"settle_time": 0}), []
    drop(landing, "a.csv", "id,v\n" + "".join(f"{n},{n}\n" for n in range(50)))
    load(rig, [2])
    AFTER_READ.enable(lambda storage, name: read.append(name))

    load(rig, [1, 0])

    assert "a.csv" not in read
    assert (values(path), handoffs(path)) == ({n: n for n in range(50)}, [])
    assert [(file.status, file.rows) for file in rig.table.files()] == [("loaded", 50)]


@pytest.mark.parametrize("mishap", ["damaged", "deleted", "unlisted", "not written"])
def test_without_a_sound_handoff_a_group_reads_for_itself(rig, path, decoded, mishap):
    def fail(storage, name, content):
        if mishap == "not written" and "staging" in name:
            raise OSError("No space left on device")

    rig = rig(2, schema=COLUMNS)
    receipt = rig.client.upsert("t", rows(range(30), v=7))
    BEFORE_WRITE.enable(fail)
    rig.groups[0].drain("t")
    for file in handoffs(path):
        if mishap == "damaged":
            file.write_bytes(file.read_bytes().replace(b"\7" + bytes(7), b"\6" + bytes(7)))
        elif mishap == "deleted":
            file.unlink()
        else:
            rig.server.client.delete(*rig.server.client.keys("headrace:handoffs:*"))

    assert counts(rig.wait(receipt)) == {"inserted": 30}
    assert (set(values(path).values()), len(decoded)) == ({7}, 2)


def test_a_group_that_is_far_behind_is_left_few_handoffs_and_then_rejoins(rig, path, decoded):
    rig = rig(2, schema=COLUMNS)
    for number in range(12):
        rig.client.upsert("t", rows(range(20), v=number))
        rig.groups[0].drain("t")
    assert len(handoffs(path)) == 8

    rig.drain()
    decoded.clear()
    rig.wait(rig.client.upsert("t", rows(range(10), v=12)))

    assert (values(path), len(decoded)) == ({n: 12 if n < 10 else 11 for n in range(20)}, 1)


def test_a_group_waits_while_another_reads_and_is_woken_by_it(rig, decoded):
    rig, outcomes = rig(2, schema=COLUMNS), []
    receipt = rig.client.upsert("t", rows(range(20), v=1))
    rig.server.client.delete(names.group_queue(1), *rig.server.client.keys("headrace:queued:*"))
    DECODING_PUSH.enable(lambda entry: outcomes.append(rig.groups[1].drain("t")))

    rig.groups[0].drain("t")

    assert (outcomes, rig.server.client.llen(names.group_queue(1))) == (["0 pushes"], 1)
    assert (counts(rig.wait(receipt)), len(decoded)) == ({"inserted": 20}, 1)


def test_another_groups_commit_costs_neither_a_second_plan_nor_a_lost_race(rig, path):
    rig, plans, commits = rig(2, schema=COLUMNS), [], []
    rig.table.upsert(rows(range(20), v=0))
    receipt = rig.client.upsert("t", rows(range(10, 30), v=1))

    def let_the_other_commit_first(changes):
        plans.append(changes)
        if len(plans) == 1:
            assert rig.groups[1].drain("t") == "1 pushes"

    PLANNING.enable(let_the_other_commit_first)
    BEFORE_COMMIT.enable(commits.append)
    rig.groups[0].drain("t")

    assert (len(plans), len(commits)) == (2, 2)
    assert counts(receipt.wait(0)) == {"inserted": 10, "updated": 10}
    assert values(path) == {n: int(n >= 10) for n in range(30)}


def untidy_files(chance):
    """Yield files with bad rows, new columns, wider types, late records and deletes."""
    for number in range(14):
        records = [
            {"id": chance.randrange(40), "at": number + chance.randrange(3), "v": n}
            for n in range(12)
        ]
        records[0] |= chance.choice([{"v": "bad"}, {"id": None}, {f"c{number}": 1}, {}])
        records[1] |= {"op": "gone"} | ({"v": 0.5} if number == 8 else {})
        text = "".join(json.dumps(record) + "\n" for record in records)
        yield f"{number}.jsonl", chance.choice([text, text, text + "{cut off\n", '{"other": 1}\n'])


@pytest.mark.parametrize("seed", range(2))
def test_untidy_files_give_three_groups_what_they_give_one(redis_server, tmp_path, seed):
    def outcome(groups):
        redis_server.client.flushall()
        (folder := tmp_path / str(groups) / "in").mkdir(parents=True)
        path, turns = folder.with_name("table"), random.Random(seed)
        options = {"settle_time": 0, "delete_when": "op=gone", "max_files_per_batch": 2}
        rig = Rig(redis_server, path, groups, [folder], shards=6, sequence="at", options=options)
        drop(folder, "first.jsonl", rows([0], at=0, v=0))
        for number, (name, content) in enumerate(untidy_files(random.Random(seed))):
            drop(folder, name, content)
            if number % 3 == 0:
                load(rig, turns.sample(range(groups), groups))
        load(rig, range(groups))
        files = {f.path: (f.status, f.rows, f.rejected) for f in rig.table.files()}
        totals = {k: n for k, n in Landing(folder, path).totals.items() if k.isidentifier()}
        return by_key(read_deltalake(path)), sorted(map(repr, rig.rejects())), files, totals

    assert outcome(3) == outcome(1)
