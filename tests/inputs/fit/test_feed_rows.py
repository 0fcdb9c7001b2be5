"""A batch of a change feed is applied as changes, or refused."""

import pyarrow as pa
import pytest
from deltalake import DeltaTable

import headrace
from headrace import Table
from support.entrances import ENTRANCES, by_file, create
from support.readers import by_key, read_deltalake, values
from support.tables import counts, rows


def events(*changes):
    return [{"id": key, "v": value, "_change_type": change} for change, key, value in changes]


@pytest.fixture
def source(tmp_path):
    table = create(tmp_path / "source", sequence="at", options={"change_data_feed": True})
    table.upsert(rows(range(4), v="a", at=1))
    table.upsert(rows([1], v="b", at=1))
    table.delete(rows([2], at=2))
    return tmp_path / "source"


@pytest.mark.parametrize("before_images", [True, False])
@pytest.mark.parametrize("sequence", [None, "at"])
def test_upserting_the_batches_of_a_feed_makes_a_copy(path, source, sequence, before_images):
    copy = create(path, sequence=sequence)

    with headrace.subscribe([source], since=0, before_images=before_images) as batches:
        for batch in batches:
            copy.upsert(batch.rows)
            batch.ack()

    assert by_key(read_deltalake(path)) == by_key(read_deltalake(source))


@pytest.mark.parametrize("write", ENTRANCES)
def test_changes_apply_in_order_and_a_preimage_never_wins(path, write):
    table = create(path, shards=3)
    table.upsert(rows([1, 2, 3], v="old"))
    changes = [("update_postimage", 1, "new"), ("update_preimage", 1, "old"), ("delete", 2, "old")]
    changes += [("delete", 3, "old"), ("insert", 3, "back"), ("insert", None, "no key")]

    (reject,) = write(path, events(*changes))

    assert "no key" in reject.record
    assert (values(path), table.schema.names) == ({1: "new", 3: "back"}, ["id", "v"])


def test_a_csv_file_of_changes_is_applied(path):
    create(path)

    by_file(path, "csv", "id,v,_change_type\n1,a,insert\n2,b,insert\n1,a,delete\n")

    assert by_key(read_deltalake(path)) == {2: {"id": 2, "v": "b"}}


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("upsert", [("insert", 1, "a"), ("update", 1, "b")], '"update" is none of insert'),
        ("upsert", [("update_preimage", 1, "a"), ("update_postimage", 2, "a")], "changes the key"),
        ("patch", [("delete", 1, "a")], "upsert it"),
    ],
)
def test_changes_whose_meaning_is_in_doubt_are_refused(path, method, changes, message):
    table = create(path)

    with pytest.raises(headrace.InvalidInput, match=message):
        getattr(table, method)(events(*changes), on_bad_rows="reject")
    assert table.version is None


def test_deltas_change_data_feed_is_refused_until_it_is_put_in_order(path, source):
    feed, copy = pa.table(DeltaTable(source).load_cdf(starting_version=0)), create(path)

    with pytest.raises(headrace.InvalidInput, match="sort all of it by _commit_version"):
        copy.upsert(feed)
    ordered = sorted(feed.to_pylist(), key=lambda r: (r["_commit_version"], r["_change_type"]))
    copy.upsert(pa.Table.from_pylist(ordered).drop(["_commit_version", "_commit_timestamp"]))

    assert by_key(read_deltalake(path)) == by_key(read_deltalake(source))


def test_the_lines_of_the_changes_command_are_refused_for_debeziums(cli, path, source):
    (cli.folder / "a.jsonl").write_text(cli("changes", source, "--since", "0").stdout)

    assert "--output debezium" in cli.error("upsert", path, "a.jsonl", "--key", "id")


def test_a_table_that_has_or_declares_the_column_keeps_it_as_data(tmp_path, path, released):
    released.run(
        "Table.create(sys.argv[1], key='id').upsert([{'id': 1, '_change_type': 'insert'}])", path
    )
    schema = pa.schema({"id": pa.int64(), "_change_type": pa.string()})
    (record,) = events(("delete", 2, "a"))

    for table in (Table.open(path), create(tmp_path / "declared", schema=schema)):
        assert counts(table.upsert([record])) == {"inserted": 1}
        assert table.get({"id": 2}) == record


def test_a_column_of_that_name_that_names_no_change_is_data(path):
    create(path).upsert(events(("modified", 1, "a")))

    assert values(path, "_change_type") == {1: "modified"}


def test_nulls_alone_do_not_add_the_column(path):
    table = create(path)

    table.upsert(events((None, 1, "a")))

    assert "_change_type" not in table.schema.names


def test_a_file_whose_deletes_are_marked_twice_is_refused_if_the_marks_differ(path):
    create(path, options={"delete_when": "gone=true"})

    (reject,) = by_file(path, "csv", "id,gone,_change_type\n1,false,delete\n")

    assert "names other rows as its deletes" in reject.reason
