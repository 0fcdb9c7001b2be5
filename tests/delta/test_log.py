import errno
import json
import os
import stat

import pytest
from deltalake import DeltaTable

import headrace
from headrace import Table
from headrace.storage.local_folder import BEFORE_SYNC
from headrace.storage.storage import AFTER_CREATE, BEFORE_CREATE, BEFORE_WRITE, Storage
from support.files import data_files
from support.readers import values
from support.tables import before_next_commit, counts, rows


def clean_log_before_a_checkpoint(path):
    table = DeltaTable(path)
    table.create_checkpoint()
    for version in range(table.version()):
        (path / "_delta_log" / f"{version:020}.json").unlink(missing_ok=True)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux's /proc")
def test_all_that_a_commit_needs_is_on_disk_before_it_appears(path, monkeypatch):
    table = Table.create(path, key="id", sequence="n", partition_by="p")
    table.upsert(rows(range(5000), n=1, p="a"))
    before, commit = set(path.rglob("*")), path / "_delta_log" / f"{1:020}.json"
    synced, fsync = [], os.fsync

    def recording(descriptor):
        synced.append((os.fstat(descriptor), commit.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording)
    table.upsert(rows(range(0, 5000, 6), n=2, p="b"), idempotency_key="k")

    new = set(path.rglob("*")) - before
    assert {"p=b", "idempotency"} <= {entry.name for entry in new}
    assert "state" in {entry.parent.name for entry in new}
    assert new & set(path.glob("deletion_vector_*"))
    needed = new | {entry.parent for entry in new - {commit}}
    early = {status.st_ino for status, is_visible in synced if not is_visible}
    assert [entry for entry in needed if entry.stat().st_ino not in early] == []
    late = [status for status, is_visible in synced if is_visible and stat.S_ISDIR(status.st_mode)]
    assert commit.parent.stat().st_ino in {status.st_ino for status in late}


@pytest.mark.parametrize("landed", [True, False])
def test_a_commit_whose_reply_is_lost_takes_effect_once(path, landed):
    table = Table.create(path, key="id")
    table.upsert(rows([1], v="a"))
    failures = [headrace.StorageError("timed out")]

    def lose_the_reply(storage, name, content):
        if failures:
            raise failures.pop()

    (AFTER_CREATE if landed else BEFORE_CREATE).enable(lose_the_reply)
    result = table.upsert(rows([2], v="b"))

    assert failures == []
    assert (result.version, counts(result), table.version) == (1, {"inserted": 1}, 1)
    assert values(path) == {1: "a", 2: "b"}


def test_a_commit_in_doubt_keeps_its_files(path, monkeypatch):
    table = Table.create(path, key="id")
    table.upsert(rows([1], v="a"))
    in_flight = []

    def timing_out(storage, name, content):
        in_flight.append((name, content))
        raise headrace.StorageError("timed out")

    with monkeypatch.context() as patched, BEFORE_CREATE.enabled(timing_out):
        patched.setattr(Storage, "is_local", False)  # A disk has no late requests.
        with pytest.raises(headrace.CommitUnknown):
            table.upsert(rows([2], v="b"))
    Storage(path).create(*in_flight[0])

    assert values(path) == {1: "a", 2: "b"}


def test_a_full_disk_commits_nothing_and_leaves_no_data(path):
    table = Table.create(path, key="id", options={"target_row_num": 1})
    table.upsert(rows([0], v="a"))
    files = data_files(path)

    def fail(storage, name, content):
        if "bucket2" in name:
            raise headrace.StorageError("No space left on device")

    BEFORE_WRITE.enable(fail)
    with pytest.raises(headrace.StorageError, match="No space"):
        table.upsert(rows([1, 2, 3], v="b"))

    assert (table.version, data_files(path)) == (0, files)


def test_state_and_rows_survive_another_programs_checkpoint_and_cleanup(path):
    idle = Table.create(path, key="id", sequence="n", partition_by="p")
    idle.upsert(rows(range(4), n=1, v="a", p=None))
    other = Table.open(path)
    other.delete(rows([0], n=5), idempotency_key="k")
    other.upsert(rows([1], n=2, v="b", p="x"))
    clean_log_before_a_checkpoint(path)

    assert counts(idle.upsert(rows([0, 1], n=3, v="c", p="x"))) == {"stale": 1, "updated": 1}
    assert Table.open(path).delete(rows([0], n=5), idempotency_key="k").repeated
    assert values(path) == {1: "c", 2: "a", 3: "a"}
    with pytest.raises(headrace.VersionNotFound, match="it has 2 to 3"):
        idle.to_arrow(1)


def test_a_writer_that_stalls_through_a_cleanup_does_not_claim_success(path, monkeypatch):
    stalled = Table.create(path, key="id")
    stalled.upsert(rows([1], v="a"))

    def overtake():
        for key in (2, 3):
            Table.open(path).upsert(rows([key], v="rival"))
        clean_log_before_a_checkpoint(path)

    before_next_commit(monkeypatch, overtake)
    with pytest.raises(headrace.CommitUnknown):
        stalled.upsert(rows([4], v="stalled"))

    assert stalled.upsert(rows([4], v="again")).version == 3
    assert values(path) == {1: "a", 2: "rival", 3: "rival", 4: "again"}


def test_a_first_commit_that_was_cut_off_is_finished_by_the_next_reader(path):
    Table.create(path, key="id").upsert(rows([1], v="a"))
    (path / "_delta_log" / f"{0:020}.json").unlink()

    assert Table.open(path).version == 0
    assert values(path) == {1: "a"}


@pytest.mark.parametrize(("content", "message"), [(None, "has a gap"), ("", "not a Delta commit")])
def test_a_damaged_log_is_reported_not_skipped(path, content, message):
    table = Table.create(path, key="id")
    for key in range(3):
        table.upsert(rows([key]))
    commit = path / "_delta_log" / f"{1:020}.json"
    commit.unlink()
    if content is not None:
        commit.write_text(content)

    with pytest.raises(headrace.CorruptTable, match=message):
        Table.open(path).upsert(rows([9]))


def test_a_feature_or_rule_that_appears_later_is_refused_by_name(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1]))
    DeltaTable(path).alter.add_constraint({"positive": "id > 0"})
    with pytest.raises(headrace.UnsupportedTable, match=r"delta\.constraints\.positive"):
        table.upsert(rows([-1]))

    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": ["teleport"], "writerFeatures": ["teleport"]}
    (path / "_delta_log" / f"{2:020}.json").write_text(json.dumps({"protocol": protocol}))
    with pytest.raises(headrace.UnsupportedTable, match="'teleport'"):
        table.to_arrow()


def test_nobody_acts_on_a_commit_whose_name_is_not_synced_yet(path):
    reader, synced = Table.create(path, key="id"), []
    reader.upsert([{"id": 1}])
    Table.open(path).upsert([{"id": 2}])

    for look in (lambda: Table.open(path).version, lambda: reader.get({"id": 2})):
        with BEFORE_SYNC.enabled(synced.append):
            assert look()
        assert synced.pop() == f"{path}/_delta_log"


def test_a_table_on_a_read_only_mount_is_read(path):
    def refuse(folder):
        raise OSError(errno.EROFS, "Read-only file system")

    Table.create(path, key="id").upsert([{"id": 1}])

    with BEFORE_SYNC.enabled(refuse):
        assert Table.open(path).get({"id": 1}) == {"id": 1}
