"""AWS DMS's full load, and its place before the changes."""

import pytest

from headrace import Table
from support.files import drop
from support.landing import AT_ONCE, Landing, load
from support.readers import values

LOAD, CHANGES = "LOAD0000000A.csv", "20260410-093000123.csv"
OLD, NEW = "id,v\n1,new\n2,new\n3,new\n", "Op,id,v\nU,1,paid\nD,2,new\n"
FINAL = {1: "paid", 3: "new"}


def test_changes_that_are_inserts_only_have_no_operation(landing, path):
    load(landing, path, {CHANGES: "1,a\n2,b\n"}, format="dms", csv_columns="id,v")

    assert values(path) == {1: "a", 2: "b"}


def test_a_delete_with_a_blank_sequence_is_not_dropped_as_stale(landing, path):
    files = {LOAD: "id,n,v\n1,5,a\n2,5,b\n", CHANGES: "Op,id,n,v\nD,1,0,\nD,2,4,b\n"}

    worker = load(landing, path, files, sequence="n", format="dms")

    assert ([reject.line for reject in worker.rejects], worker.totals["stale"]) == ([2], 1)


def test_upsert_takes_the_full_load_first_and_says_when_it_comes_later(cli, tmp_path, path):
    files = drop(tmp_path, CHANGES, NEW), drop(tmp_path, LOAD, OLD)

    assert cli("upsert", path, *files, "--key", "id", "--format", "dms").stderr == ""
    assert values(path) == FINAL
    assert "full load" in cli("upsert", path, files[1]).stderr


@pytest.mark.parametrize("max_files_per_batch", [1, 1000])
def test_a_listing_that_holds_both_loads_the_full_load_first(landing, path, max_files_per_batch):
    files = {f"s/t/2026/04/10/{CHANGES}": NEW, f"s/t/{LOAD}": OLD}

    worker = load(landing, path, files, format="dms", max_files_per_batch=max_files_per_batch)

    assert (values(path), worker.rejects) == (FINAL, [])


def test_changes_wait_for_the_full_load_in_another_folder(tmp_path, landing, path):
    Table.create(path, key="id", options=AT_ONCE | {"format": "dms"})
    drop(landing, CHANGES, NEW)
    drop(tmp_path / "full", LOAD, OLD)
    worker = Landing(landing, path, also=[tmp_path / "full"])

    worker.run()
    worker.run()

    assert (values(path), worker.rejects) == (FINAL, [])
    drop(tmp_path / "full", "LOAD0000000B.csv", OLD)
    worker.run()
    assert (values(path), len(worker.rejects)) == (FINAL, 1)


@pytest.mark.parametrize("is_compacted", [False, True])
@pytest.mark.parametrize(
    ("reloaded", "rows"), [(".", FINAL), (LOAD, {1: "new", 2: "new", 3: "new"})]
)
def test_a_late_full_load_is_rejected_until_it_is_reloaded(
    cli, landing, path, reloaded, rows, is_compacted
):
    load(landing, path, {CHANGES: NEW}, format="dms")
    worker = load(landing, path, {LOAD: OLD})
    assert values(path) == {1: "paid"}
    assert ["--reload" in reject.reason for reject in worker.rejects] == [True]
    if is_compacted:
        worker.log.compact()

    cli("files", path, landing / reloaded, "--reload")
    load(landing, path, {})

    assert values(path) == rows


def test_a_sequence_settles_a_late_full_load(landing, path):
    load(landing, path, {CHANGES: "Op,id,v\nU,1,5\n"}, sequence="v", format="dms")

    worker = load(landing, path, {LOAD: "id,v\n1,4\n2,4\n"})

    assert (values(path), worker.rejects) == ({1: 5, 2: 4}, [])


def test_the_name_means_nothing_in_other_formats(landing, path):
    load(landing, path, {CHANGES: "id,v\n1,a\n", LOAD: "id,v\n1,b\n"})

    assert values(path) == {1: "b"}


@pytest.mark.parametrize("text", ["id,op\n1,I\n2,D\n", "id,Op\n1,I\n2,D\n", "Op,id\nI,1\nD,2\n"])
def test_a_full_loads_own_op_column_is_data(landing, path, text):
    load(landing, path, {LOAD: text}, format="dms")

    assert values(path, "op" if "op" in text else "Op") == {1: "I", 2: "D"}


@pytest.mark.parametrize("full", ["ab,x,y\n", "I,ab,x,y\n"])
def test_rows_without_a_header_never_shift_into_other_columns(landing, path, full):
    files = {LOAD: full, "LOAD0000000B.csv": "cd,x,y,z\n", CHANGES: "U,ab,z\nD,ab,x\n"}

    worker = load(landing, path, files, format="dms", csv_columns="id,v,fax")

    assert (values(path), len(worker.rejects)) == ({"ab": "x"}, 3)
