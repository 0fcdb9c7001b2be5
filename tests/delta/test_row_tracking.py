"""Row tracking, judged by the log and the files alone, as Delta's protocol describes them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace import Table
from headrace.delta.log.log import read_commit
from headrace.delta.row_tracking import PRESERVED
from headrace.inputs import streams
from headrace.table.core.transaction import transact
from support.mapping import map_columns
from support.tables import before_next_commit, open_view, rows

ENABLED = {
    "delta.enableRowTracking": "true",
    "delta.rowTracking.materializedRowIdColumnName": "_id",
    "delta.rowTracking.materializedRowCommitVersionColumnName": "_version",
}


def track_rows(path, settings=ENABLED):
    """Add the feature, number the files that are there, and then set these, as Spark does."""
    view = open_view(path)
    protocol = view.snapshot.protocol
    features = [*protocol.get("writerFeatures", ()), "rowTracking", "domainMetadata"]
    raised = protocol | {"minWriterVersion": 7, "writerFeatures": features}
    transact(view, lambda t: t.commit("UPGRADE PROTOCOL", [{"protocol": raised}]))
    adds = [file.add(data_change=False) for file in view.snapshot.files.values()]
    transact(view, lambda t: t.commit("ROW TRACKING BACKFILL", adds, settings=settings))


def tracked_table(path, first_rows, settings=ENABLED, **definition):
    table = Table.create(path, key="id", **definition)
    table.upsert(first_rows)
    track_rows(path, settings)
    return table


def stable(path, *by):
    """Return each row's id and commit version, once the fresh ids are seen to be sound."""
    view, found, fresh = open_view(path), {}, []
    for file in view.snapshot.files.values():
        for at, row in enumerate(pq.ParquetFile(path / file.path).read().to_pylist()):
            fresh.append(file.base_row_id + at)
            if at not in view.mask(file):
                own, version = row.get("_id"), row.get("_version")
                key = (row["id"], *map(row.get, by)) if by else row["id"]
                found[key] = fresh[-1] if own is None else own, version or file.row_commit_version
    mark = json.loads(view.snapshot.domains["delta.rowTracking"]["configuration"])
    assert len(set(fresh)) == len(fresh)
    assert max(fresh) <= mark["rowIdHighWaterMark"]
    assert len({own for own, _ in found.values()}) == len(found)
    return found


def preserved(path):
    view = open_view(path)
    return read_commit(view.storage, view.version)[0]["commitInfo"].get("tags", {}).get(PRESERVED)


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("vectors", [True, False])
def test_a_row_keeps_its_id_through_updates_and_its_version_through_copies(
    path, vectors, is_mapped
):
    first = rows(range(8), p="a", v=1)
    table = tracked_table(path, first, deletion_vectors=vectors, partition_by="p", shards=2)
    if is_mapped:
        map_columns(path)
    expected = stable(path)

    for write, given in (table.upsert, rows([5, 1], p="b", v=2)), (table.patch, rows([1, 2], v=3)):
        version = write(given).version
        expected |= {row["id"]: (expected[row["id"]][0], version) for row in given}
        assert (stable(path), preserved(path)) == (expected, "true")
    table.delete(rows([3]))
    del expected[3]
    table.compact(full=True)
    assert (stable(path), preserved(path)) == (expected, "true")
    table.alter(types={"v": "string"})
    table.alter(rename_columns={"v": "w"})
    assert stable(path) == expected
    table.erase(rows([7]))
    del expected[7]
    assert stable(path) == expected
    table.compact(full=True)
    assert (stable(path), preserved(path)) == (expected, "true")

    version = table.upsert(rows([3], p="a")).version
    assert stable(path) == expected | {3: (stable(path)[3][0], version)}
    assert stable(path)[3][0] > 7
    assert table.to_arrow().column_names == ["id", "p", "w"]


def test_where_it_is_only_supported_rows_get_fresh_ids_and_files_keep_theirs(path):
    table = tracked_table(path, rows(range(4), v=1), settings={})
    (first,) = open_view(path).snapshot.files.values()

    version = table.upsert(rows([1], v=2)).version

    actions = read_commit(open_view(path).storage, version)
    files = [(kind, a[kind]) for a in actions for kind in ("remove", "add") if kind in a]
    assert [(kind, file["baseRowId"], file["defaultRowCommitVersion"]) for kind, file in files] == [
        ("remove", 0, first.row_commit_version),
        ("add", 0, first.row_commit_version),
        ("add", 4, version),
    ]
    assert (stable(path)[1], preserved(path)) == ((4, version), None)


def test_while_it_is_suspended_no_id_is_given(path):
    table = tracked_table(path, rows([1]), settings={"delta.rowTrackingSuspended": "true"})

    table.upsert(rows([2]))

    files = open_view(path).snapshot.files.values()
    assert {file.base_row_id for file in files} == {0, None}


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_write_that_loses_its_race_numbers_its_rows_after_the_winners(
    path, monkeypatch, is_stream
):
    monkeypatch.setattr(streams, "CHUNK_ROWS", 2)
    table = tracked_table(path, rows(range(3), v=1))
    given = rows([0, 10, 11, 0, 1, 0, 0, 0, 0, 12], v=2)
    before_next_commit(monkeypatch, lambda: Table.open(path).upsert(rows([20, 21], v=1)))

    version = table.upsert(iter(given) if is_stream else given).version

    found = stable(path)
    assert [found[key] for key in (0, 1)] == [(0, version), (1, version)]
    assert {found[key][0] for key in (20, 21)} == {3, 4}
    assert {found[key][1] for key in (10, 11, 12)} == {version}


def test_a_write_that_loses_its_race_to_the_feature_keeps_the_ids_too(path, monkeypatch):
    table = Table.create(path, key="id")
    table.upsert(rows(range(3), v=1))
    before_next_commit(monkeypatch, lambda: track_rows(path))

    version = table.upsert(rows([1], v=2)).version

    assert (stable(path)[1], preserved(path)) == ((1, version), "true")


def test_a_checkpoint_has_the_ids_of_files_and_of_removes_and_the_mark(path):
    table = tracked_table(path, rows(range(4), v=1))
    table.upsert(rows([1], v=2))
    expected = stable(path)

    table.compact()
    for commit in sorted(path.glob("_delta_log/*.json"))[:-1]:
        commit.unlink()

    removes = pq.read_table(max(path.glob("_delta_log/*.parquet")))["remove"].drop_null()
    assert 0 in {remove["baseRowId"] for remove in removes.to_pylist()}
    Table.open(path).upsert(rows([9], v=1))
    assert stable(path).items() > expected.items()


def test_a_version_of_a_history_keeps_its_id_when_it_ends(path):
    table = tracked_table(path, rows([1, 2], at=10, v="a"), sequence="at", scd2=True)
    before = stable(path, "__START_AT")

    table.upsert(rows([1], at=30, v="c"))
    version = table.upsert(rows([1], at=20, v="b")).version

    found = stable(path, "__START_AT")
    assert sorted(found) == [(1, 10), (1, 20), (1, 30), (2, 10)]
    assert (found[1, 10], found[2, 10]) == ((before[1, 10][0], version), before[2, 10])


def test_a_repair_keeps_the_id_of_the_row_that_stays(path):
    table = tracked_table(path, rows([1, 2], at=1), sequence="at")
    twin, before = pa.table({"id": [1], "at": [0]}), stable(path)
    transact(open_view(path), lambda t: t.commit("WRITE", [t.stage_rows(None, twin, {}).add()]))

    assert table.repair().duplicate_rows == 1

    assert (stable(path), preserved(path)) == (before, "true")


def test_a_copy_without_the_ids_does_not_claim_to_keep_them(path):
    table = tracked_table(path, rows([1]))
    (file,), copy = open_view(path).snapshot.files.values(), table.to_arrow()

    transact(
        open_view(path),
        lambda t: t.commit("OPTIMIZE", [file.remove(0), t.stage_rows(None, copy, {}).add()]),
    )

    assert preserved(path) == "false"


def test_a_column_may_not_take_a_hidden_ones_name(path):
    table = tracked_table(path, rows([1]))

    with pytest.raises(headrace.InvalidInput, match="row tracking needs the column name '_ID'"):
        table.upsert(rows([2], _ID=5))
