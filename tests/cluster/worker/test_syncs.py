"""Several groups and one export: the group of shard 0 syncs all shards, and the others wait."""

import random

import pytest

from headrace.sources.landing.listing import Folder
from headrace.storage.storage import Storage
from support.files import drop
from support.landing import AT_ONCE
from support.readers import values
from support.rig import Rig
from support.tables import rows


@pytest.fixture
def rig(redis_server, path, landing):
    (landing / "exports").mkdir(), (landing / "changes").mkdir()
    folders = [Folder(Storage(landing / "exports"), mode="sync"), landing / "changes"]
    return Rig(redis_server, path, groups=2, landing=folders, options=AT_ONCE)


def test_an_export_comes_after_all_earlier_files_and_before_all_later_ones(rig, path, landing):
    first, second = rig.groups
    drop(landing, "changes/1.jsonl", rows(range(40), v="early"))
    drop(landing, "exports/2.jsonl", rows(range(10, 50), v="export"))
    drop(landing, "changes/3.jsonl", rows(range(40, 60), v="late"))
    first.poll("t")

    assert [first.load("t"), first.load("t")] == ["1 commits", "0 commits"]
    assert [second.load("t"), second.load("t")] == ["1 commits", "0 commits"]
    assert values(path) == dict.fromkeys(range(40), "early")
    assert [first.load("t"), second.load("t")] == ["2 commits", "1 commits"]

    expected = dict.fromkeys(range(10, 40), "export") | dict.fromkeys(range(40, 60), "late")
    assert values(path) == expected
    assert not rig.table.verify().problems


def test_the_group_that_syncs_keeps_the_index_of_every_shard(rig, path):
    kept = [path.with_name(f"worker {number}") for number in range(2)]
    for group in rig.groups:
        index = group._jobs.opened(group._jobs.registry.find("t")).writer.index
        for shard in range(4):
            index.folder(shard).path.mkdir()

        group.reconcile("t")

    assert [len(list(folder.rglob("shard?"))) for folder in kept] == [4, 2]


@pytest.mark.parametrize("seed", range(4))
def test_groups_never_wait_for_each_other_whatever_the_files_times(rig, landing, seed):
    chance = random.Random(seed)
    rising = sorted(chance.sample(range(99), 8))  # An export older than the last is skipped.
    for number in range(8):
        folder = chance.choice(["exports", "changes"])
        modified = 1e9 + (rising[number] if folder == "exports" else chance.randrange(99))
        name = f"{folder}/{number}.jsonl"
        drop(landing, name, rows(range(number, number + 20)), modified=modified)
        rig.groups[0].poll("t")
        if chance.random() < 0.3:
            chance.choice(rig.groups).load("t")

    while {group.load("t") for group in rig.groups} != {"0 commits"}:
        pass

    assert [file.status for file in rig.table.files()] == ["loaded"] * 8
