import pyarrow as pa
import pytest

import headrace
from headrace import Table
from support.landing import load
from support.readers import READERS, by_key, values
from support.tables import before_next_commit, counts, rows


@pytest.mark.parametrize("read", READERS)
def test_an_inferred_integer_widens_while_another_writer_goes_on(path, monkeypatch, read):
    table = Table.create(path, key="id", partition_by="p")
    table.upsert(rows(range(4000), v=1, p="a"))
    table.delete(rows(range(10, 4000, 6)))
    before_next_commit(monkeypatch, lambda: Table.open(path).upsert(rows([1], v=7, p="b")))

    assert counts(table.upsert(rows([2], v=2.5, p="a"))) == {"updated": 1}

    found = by_key(read(path))
    assert ([found[key]["v"] for key in range(3)], 10 in found) == ([1.0, 7.0, 2.5], False)
    assert (table.schema.field("v").type, table.verify().problems) == (pa.float64(), ())


@pytest.mark.parametrize(
    ("stored", "most_rows"), [(1, 0), (2**53 + 1, 10)], ids=["large table", "large value"]
)
def test_where_widening_would_cost_or_lose_too_much_the_reject_names_alter(path, stored, most_rows):
    table = Table.create(path, key="id", options={"widen_max_rows": most_rows})
    table.upsert(rows([1], v=stored))

    with pytest.raises(headrace.BadRows, match="headrace alter TABLE --type v=double"):
        table.upsert(rows([2], v=2.5))
    assert (table.version, values(path)) == (0, {1: stored})


def test_declared_columns_do_not_widen_and_a_refused_batch_widens_nothing(path):
    table = Table.create(path, key="id", schema=pa.schema({"id": pa.int64(), "d": pa.int64()}))
    table.upsert(rows([1], d=1, v=1))

    with pytest.raises(headrace.BadRows, match="'d', of type long"):
        table.upsert(rows([1], d=1.5) + rows([2], v=1.5))
    assert table.schema.field("v").type == pa.int64()


def test_a_table_may_refuse_new_columns_and_fields(path):
    table = Table.create(path, key="id", options={"new_columns": "refuse"})
    table.upsert([{"id": 1, "s": {"a": 1}}])

    batch = [{"id": 2, "extra": 1}, {"id": 3, "s": {"b": 1}}, {"id": 4, "extra": None}]
    result = table.upsert(batch, on_bad_rows="reject")

    assert (counts(result), table.schema.names) == ({"inserted": 1, "rejected": 2}, ["id", "s"])


def test_alter_changes_types_and_options_or_says_why_not(cli, path):
    Table.create(path, key="id").upsert(rows([1], v=300))

    assert "holds 300, which does not fit byte" in cli.error("alter", path, "--type", "v=byte")
    assert "cannot change" in cli.error("alter", path, "--type", "id=string", status=2)
    cli("alter", path, "--type", "v=string", "--type", "new=date", "--set", "new_columns=refuse")

    assert Table.open(path).get({"id": 1}) == {"id": 1, "v": "300", "new": None}
    with pytest.raises(headrace.BadRows, match="new column"):
        Table.open(path).upsert(rows([1], other=1))


@pytest.mark.parametrize(
    ("good", "bad", "fate"), [(50, 51, "rejected"), (51, 51, "loaded"), (1, 99, "loaded")]
)
def test_a_file_that_is_mostly_bad_is_set_aside_whole(landing, path, good, bad, fate):
    content = "id,v\n" + "".join(f"{key},a\n" for key in range(good)) + ",no key\n" * bad

    worker = load(landing, path, {"a.csv": content})

    assert (worker.fates, len(worker.rejects)) == (
        {"a.csv": fate},
        1 if fate == "rejected" else bad,
    )


def test_a_column_that_has_only_said_na_takes_its_type_from_its_first_values(landing, path):
    load(landing, path, {"1.csv": "id,v\n1,NA\n", "2.csv": "id,v\n2,5\n"})

    assert values(path) == {1: None, 2: 5}
