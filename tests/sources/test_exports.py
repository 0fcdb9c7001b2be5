"""Named files as one export, and as patches."""

import gzip
import io
import os
import sys
from functools import partial

import pyarrow as pa
import pytest

from headrace import InvalidInput, InvalidUsage, Table, TableNotFound
from headrace.inputs.formats.input_file import ReadSettings
from headrace.sources import loading
from headrace.table.sync.comparison import COMPARED
from support.files import drop
from support.readers import values

ROWS = "id,v\n1,a\n2,a\n3,a\n4,a\n"


@pytest.fixture
def table(path, landing):
    table = Table.create(path, key="id")
    table.load(drop(landing, "first.csv", ROWS))
    return table


def test_the_command_syncs_its_files_together_and_patches_them(cli, table, path, landing):
    files = drop(landing, "a.csv", "id,v\n1,a\n2,b\n"), drop(landing, "b.jsonl", [{"id": 5}])

    done = cli("upsert", path, *files, "--mode", "sync")
    cli("upsert", path, drop(landing, "c.csv", "id,w\n1,x\n"), "--mode", "patch")

    assert "2 files: 1 inserted, 1 updated, 2 deleted, 0 skipped as stale, 1 unch" in done.stdout
    assert (values(path), values(path, "w")[1]) == ({1: "a", 2: "b", 5: None}, "x")


def test_the_command_names_force_as_the_fix(cli, path, landing):
    Table.create(path, key="id").upsert([{"id": key, "v": "a"} for key in range(200)])
    command = "upsert", path, drop(landing, "a.csv", ROWS), "--mode", "sync"

    refused = cli(*command, status=1)

    assert "a.csv is refused, because it would delete 196 of the table's 200" in refused.stderr
    assert "add --force" in refused.stderr
    assert cli.json(*command, "--force")["deleted"] == 196


def test_standard_input_is_an_export(table, path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"id,v\n1,a\n2,b\n")))

    result = table.load("-", mode="sync")

    assert (result.unchanged, values(path)) == (1, {1: "a", 2: "b"})


def test_a_refused_export_creates_no_table(cli, path, landing):
    export = drop(landing, "a.csv", "id,v\n1,a\n2")

    cli("upsert", path, export, "--mode", "sync", "--key", "id", status=1)

    with pytest.raises(TableNotFound):
        Table.open(path)


def test_a_folder_is_an_export_once_it_has_a_fresh_marker(table, path, landing):
    drop(landing, "night/v=a/part-0.csv", "id\n1\n")
    drop(landing, "night/v=b/part-0.csv", "id\n2\n")

    with pytest.raises(InvalidInput, match="has no _SUCCESS"):
        table.load(landing / "night", mode="sync")
    marker = drop(landing, "night/_SUCCESS", "", modified=1e9)
    with pytest.raises(InvalidInput, match="is newer than _SUCCESS"):
        table.load(landing / "night", mode="sync")
    os.utime(marker)
    result = table.load(landing / "night", mode="sync")

    assert (result.unchanged, values(path)) == (1, {1: "a", 2: "b"})


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.csv", "", "has no rows"),
        ("a.csv", "id,v\n", "has no rows"),
        ("a.csv", "id,v\n1,b\n2,b\n3", "seems cut off"),
        ("a.csv", 'id,v\n1,b\n2,b\n3,"two\nli', "seems cut off"),
        ("a.jsonl", '{"id":1}\n{"id":2}\n{"id":3,"v', "seems cut off"),
        ("a.json", '[{"id":1},\n{"id":2},\n', "array has no end"),
        ("a.json.gz", gzip.compress(b'[{"id":1},{"id":2}', mtime=0), "array has no end"),
        ("a.csv.gz", gzip.compress(ROWS.encode(), mtime=0)[:-9], "not a whole gzip"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet"),
        ("a.csv", "id,v\n1,b\n,b\n,b\n", "2 of its 3 records are bad"),
        ("a.csv", "no,v\n1,b\n", "lacks the key column"),
    ],
    ids=range(11),
)
def test_an_unsound_export_changes_nothing_even_if_forced(table, landing, name, content, reason):
    with pytest.raises(InvalidInput, match=reason):
        table.load(drop(landing, name, content), mode="sync", force=True)

    assert table.version == 0


def test_a_whole_json_array_and_a_good_last_line_without_an_end_are_sound(table, landing):
    array = drop(landing, "a.json", '[{"id":1,"v":"a"},\n{"id":2,"v":"a"}]\n')

    assert table.load(array, mode="sync").unchanged == 2
    assert table.load(drop(landing, "a.csv", "id,v\n1,a"), mode="sync").deleted == 1


def test_an_export_that_changes_while_it_is_read_is_refused(table, landing, monkeypatch):
    monkeypatch.setattr(loading, "ReadSettings", partial(ReadSettings, chunk_bytes=16))
    export = drop(landing, "a.csv", "id,v\n" + "1,b\n" * 100)

    with (
        COMPARED.enabled(lambda records: drop(landing, "a.csv", "id,v\n1,b\n")),
        pytest.raises(InvalidInput, match="changed or was removed while it was read"),
    ):
        table.load(export, mode="sync")

    assert table.version == 0


@pytest.mark.parametrize(
    ("kept", "line"),
    [
        ("7", "7,a,b"),
        ("7", "007,a,b"),
        ("1234", '"1,234",a,b'),
        ("Müller & Co", "Müller & Co,a,b"),
        ("a-1", '"a-1,b'),
    ],
)
def test_a_key_that_may_be_in_an_unparsed_line_is_not_deleted(path, landing, kept, line):
    table = Table.create(path, key="id")
    table.load(drop(landing, "a.csv", f"{ROWS}{kept},a\n"))

    result = table.load(drop(landing, "b.csv", f"id,v\n{line}\n2,a\n3,a\n"), mode="sync")

    assert set(map(str, values(path))) - {"1"} == {"2", "3", kept}
    assert result.rejected == 1
    assert "are not deleted" in result.notices[0]


def test_an_unparsed_line_holds_all_deletes_if_keys_have_many_spellings(path, landing):
    table = Table.create(path, key="id")
    table.load(drop(landing, "a.csv", "id,v\n2026-01-01,a\n2026-01-02,a\n2026-01-03,a\n"))
    export = drop(landing, "b.csv", "id,v\n2026-01-01,b\n2 Jan 2026,a,b\n")

    result = table.load(export, mode="sync")

    assert (result.updated, result.deleted) == (1, 0)
    assert "are not deleted" in result.notices[0]


def test_the_differences_are_read_as_their_whole_file_spells_them(path, landing):
    table = Table.create(path, key="id")
    table.load(drop(landing, "a.csv", "id,v,d\n1,2.5,2026-01-13\n2,1.5,2026-01-01\n"))

    result = table.load(
        drop(landing, "b.csv", "id;v;d\n1;2,5;13/01/2026\n2;1.250;02/03/2026\n"), mode="sync"
    )
    table.load(drop(landing, "c.csv", "id;v;d\n3;1.250;02/03/2026\n"))

    assert (result.unchanged, values(path)) == (1, {1: 2.5, 2: 1250, 3: 1250})
    assert {day.month for day in values(path, "d").values()} == {1, 3}


def test_a_row_that_only_the_writer_rejects_has_its_own_line(path, landing, monkeypatch):
    monkeypatch.setattr(loading, "ReadSettings", partial(ReadSettings, chunk_bytes=16))
    table = Table.create(path, key="id", options={"widen_max_rows": 1})
    lines = "id,v\n" + "".join(f"{key},1\n" for key in range(9))
    table.load(drop(landing, "a.csv", f"{lines}9,1\n"))

    result = table.load(drop(landing, "b.csv", f"{lines}9,1.5\n"), mode="sync")

    assert [(reject.line, reject.record) for reject in result.rejects] == [(11, "9,1.5")]
    assert values(path) == dict.fromkeys(range(10), 1)


def test_marked_deletes_count_towards_the_half(path, landing):
    table = Table.create(path, key="id", options={"delete_when": "gone=true"})
    table.upsert([{"id": key, "gone": False} for key in range(200)])
    export = "id,gone\n" + "".join(f"{key},{key > 10}\n" for key in range(200))

    with pytest.raises(InvalidInput, match="would delete 189 of"):
        table.load(drop(landing, "a.csv", export), mode="sync")


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"mode": "sync", "format": "debezium"}, "hold changes, not the whole table"),
        ({"mode": "sync", "format": "dms"}, "hold changes, not the whole table"),
        ({"force": True}, "Only a sync can be forced"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(table, landing, keywords, reason):
    with pytest.raises(InvalidUsage, match=reason):
        table.load(landing / "first.csv", **keywords)


@pytest.fixture
def night(landing):
    drop(landing, "night/part-00001.csv", "id,v\n1,a\n")
    (landing / "night/_SUCCESS").touch()
    return landing / "night"


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("part-00002.csv", "", "no bytes"),
        ("part-00002.jsonl", "", "no bytes"),
        ("part-00000.csv.gz", "", "no bytes"),
        ("part-00000.json.zst", "", "no bytes"),
        ("part-00002.csv", "id,v", "only a header"),
        ("part-00002.csv", "i", "only a header"),
        ("v=b/part-00002.csv.tmp", "id\n2\n", "named as unfinished"),
    ],
)
def test_a_part_that_is_cut_at_its_start_or_unfinished_is_refused(
    table, night, name, content, reason
):
    drop(night, name, content)

    with pytest.raises(InvalidInput, match=f"{name} .*{reason}"):
        table.load(night, mode="sync", force=True)

    assert table.version == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("part-00000-c000.csv", ""),
        ("part-00002.csv", "id,v\n"),
        ("part-00002.csv.gz", gzip.compress(b"", mtime=0)),
        (".part-00002.csv.tmp", "id"),
        ("scratch.tmp/part-00002.csv", "id"),
    ],
    ids=range(5),
)
def test_a_part_that_is_plainly_empty_or_hidden_is_sound(table, night, name, content):
    drop(night, name, content)

    assert table.load(night, mode="sync").deleted == 3


def test_a_part_that_is_a_dangling_link_is_refused(table, night):
    (night / "part-00002.csv").symlink_to(night / "gone")

    with pytest.raises(InvalidInput, match=r"night/part-00002\.csv is a link that leads nowhere"):
        table.load(night, mode="sync")


@pytest.mark.parametrize("chunk_bytes", range(20, 42))
def test_an_array_is_judged_by_its_end_wherever_its_chunks_end(
    table, landing, monkeypatch, chunk_bytes
):
    monkeypatch.setattr(loading, "ReadSettings", partial(ReadSettings, chunk_bytes=chunk_bytes))
    cut = '[{"id":1,"v":"a"},\n{"id":2,"v":"a"}\n'

    with pytest.raises(InvalidInput, match="array has no end"):
        table.load(drop(landing, "a.json", cut), mode="sync")
    assert table.load(drop(landing, "b.json", f"{cut}]\n\n"), mode="sync").unchanged == 2


def test_rows_under_a_columns_old_name_are_read_in_its_type_as_an_upsert_reads_them(path):
    schema = pa.schema({"id": pa.int64(), "v": pa.map_(pa.string(), pa.int64())})
    table = Table.create(path, key="id", rename={"old": "v"}, schema=schema)
    table.upsert([{"id": 1, "old": {"a": 1}}, {"id": 2, "old": {"b": None}}])

    result = table.sync([{"id": 1, "old": {"a": 1}}, {"id": 2, "old": {"b": None}}])

    assert result.unchanged == 2


def test_a_key_that_returns_with_its_old_sequence_stays_deleted_until_a_truncate(path):
    table = Table.create(path, key="id", sequence="at")
    export = [{"id": 1, "at": 1}, {"id": 2, "at": 2}]
    table.sync(export)
    table.sync(export[1:])

    assert table.sync(export).stale == 1
    table.truncate()
    assert table.sync(export).inserted == 2
