"""An inferred type is never a trap: it widens, or waits for its first values."""

import datetime as dt
import json
import shutil
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from deltalake import write_deltalake

import headrace
from headrace import Table
from headrace.table.core.keys.hashing import hash_keys
from headrace.table.core.transaction import STAGING_ROWS
from headrace.table.journals.copies import all_copies
from headrace.table.write.columns import rewriting
from headrace.table.write.retyping import retype
from support.entrances import ENTRANCES, create
from support.files import age, data_files, drop, live_files
from support.landing import Landing, load
from support.readers import READERS, by_key, values
from support.tables import before_next_commit, counts, open_view, rows

DAY, NOON = dt.date(2026, 3, 1), dt.datetime(2026, 3, 1, 12)
MIDNIGHT = NOON.replace(hour=0)


def typed(kind, *cells):
    return pa.array(cells, kind)


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        (typed(pa.int8(), 1), 300, pa.int64()),
        (typed(pa.int32(), 1), 2**40, pa.int64()),
        (typed(pa.int64(), 1), 10**25, pa.decimal128(38, 0)),
        (typed(pa.int64(), 1), Decimal("1.25"), pa.decimal128(38, 2)),
        (typed(pa.int8(), 1), 0.5, pa.float64()),
        (typed(pa.float32(), 0.5), 0.123456789012, pa.float64()),
        (typed(pa.decimal128(2, 1), Decimal("1.5")), Decimal("1234.5"), pa.decimal128(38, 1)),
        (typed(pa.decimal128(2, 1), Decimal("1.5")), Decimal("0.125"), pa.decimal128(38, 4)),
    ],
    ids=str,
)
def test_a_number_widens_when_a_later_value_needs_it(path, first, later, expected):
    table = Table.create(path, key="id")
    table.upsert(pa.table({"id": [1], "v": first}))

    table.upsert(rows([2], v=later))

    assert values(path) == {1: first[0].as_py(), 2: later}
    assert table.schema.field("v").type == expected


KEYS = {
    "integer": (typed(pa.int8(), *range(40)), [1000, 10**30]),
    "decimal": (
        typed(pa.decimal128(3, 1), *(Decimal(n) / 2 for n in range(40))),
        [Decimal("1234.5"), Decimal("0.25"), Decimal("0.00125")],
    ),
    "date": (typed(pa.date32(), *(DAY + dt.timedelta(n) for n in range(40))), [NOON]),
}


@pytest.mark.parametrize(("first", "later"), KEYS.values(), ids=KEYS)
def test_a_key_widens_and_keeps_its_hash_its_shard_and_its_tombstone(path, tmp_path, first, later):
    table, old = Table.create(path, key=["k", "id"], sequence="n", shards=4), first.to_pylist()
    table.upsert(pa.table({"k": ["a"] * 40, "id": first, "n": [5] * 40}))
    table.delete(rows(old[:1], k="a", n=6))
    idle = Table.open(path)
    assert idle.get({"k": "a", "id": later[0]}) is None

    for count, key in enumerate(later):
        assert counts(table.upsert(rows([key], k="a", n=5))) == {"inserted": 1}
        again = table.upsert(rows(later[: count + 1], k="a", n=5))
        assert counts(again) == {"updated": count + 1}

    assert counts(idle.upsert(rows(old, k="a", n=5))) == {"stale": 1, "updated": 39}
    table.compact(full=True)
    copy = Table.open(shutil.copytree(path, tmp_path / "copy"))
    assert counts(copy.upsert(rows(later, k="a", n=5))) == {"updated": len(later)}
    assert (len(copy.to_arrow()), copy.verify().problems) == (39 + len(later), ())
    keys = pa.table({"k": ["a"] * 40, "id": first})
    wide = keys.cast(table.schema.empty_table().select(["k", "id"]).schema)
    hashes = hash_keys(wide, open_view(path).definition.hash_types)
    assert not hashes.differs_from(hash_keys(keys)).any()


def test_the_hash_of_a_key_beyond_its_first_type_is_pinned():
    keys = pa.table({"id": typed(pa.decimal128(38, 0), Decimal(10**30))})

    hashes = hash_keys(keys, [pa.int64()])

    expected = xxhash.xxh3_128_intdigest((10**68).to_bytes(32, "little"), seed=1)
    assert int(hashes.high[0]) << 64 | int(hashes.low[0]) == expected


@pytest.mark.parametrize(
    ("first", "older", "newer"),
    [
        (typed(pa.int8(), 5, 5), 4, 1000),
        (typed(pa.int64(), 5, 5), 4.5, 5.5),
        (typed(pa.date32(), DAY, DAY), MIDNIGHT - dt.timedelta(hours=1), NOON),
    ],
    ids=["integer", "fraction", "date"],
)
def test_a_sequence_widens_with_its_tombstones(path, first, older, newer):
    table = Table.create(path, key="id", sequence="n")
    table.upsert(pa.table({"id": [1, 2], "n": first}))
    table.delete(pa.table({"id": [2], "n": first[:1]}))

    assert counts(table.upsert(rows([3], n=newer))) == {"inserted": 1}

    assert counts(table.upsert(rows([1, 2], n=older))) == {"stale": 2}
    for key in range(10, 20):  # Enough for the old tombstones to be merged with new ones.
        table.delete(rows([key], n=newer))
    assert counts(table.upsert(rows([1, 2], n=newer))) == {"updated": 1, "inserted": 1}


@pytest.mark.parametrize("read", READERS)
def test_a_partition_column_takes_larger_numbers(path, read):
    table = Table.create(path, key="id", partition_by="p")
    table.upsert(pa.table({"id": [1], "p": typed(pa.int8(), 1)}))

    table.upsert(rows([2], p=1000) + rows([3], p=1))

    assert {key: row["p"] for key, row in by_key(read(path)).items()} == {1: 1, 2: 1000, 3: 1}


@pytest.mark.parametrize("enter", ENTRANCES)
@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"a": 1}, {"a": 1.5}),
        ([{"a": [1]}], [{"a": [10**25]}]),
        ([], [1, 2]),
        ([], [{"a": 1}]),
        ([], [{"a": None}]),
        ([{"a": None}, None], [{"a": 1}]),
        ([None], [[True]]),
        ({"a": 1, "b": []}, {"a": 1, "b": [0.5]}),
    ],
    ids=str,
)
def test_nested_places_widen_and_take_the_type_of_their_first_values(path, enter, first, later):
    create(path, shards=2)
    enter(path, rows([1], v=first))

    assert not enter(path, rows([2], v=later))

    assert values(path) == {1: first, 2: later}


@pytest.mark.parametrize(
    ("missing", "later"),
    [(None, "call back"), (None, 2**60 + 1), (float("nan"), NOON), (float("nan"), True)],
)
def test_a_column_of_nulls_takes_the_type_of_its_first_values_and_then_keeps_it(
    path, missing, later
):
    table = Table.create(path, key="id")
    table.upsert(pa.table({"id": [1], "v": typed(pa.float64(), missing)}))

    table.upsert(rows([2], v=later))

    assert values(path) == {1: None, 2: later}
    with pytest.raises(headrace.BadRows):
        table.upsert(rows([3], v=[1]))


def test_a_text_column_of_nulls_stays_text_for_cells_that_look_like_numbers(landing, path):
    create(path).upsert(pa.table({"id": [1], "v": typed(pa.string(), None)}))

    load(landing, path, {"a.csv": "id,v\n2,123\n"})

    assert values(path) == {1: None, 2: "123"}


def test_a_frames_text_is_text_in_a_column_that_was_typed_as_integers_while_empty(path):
    table = Table.create(path, key="id")
    table.upsert(pa.table({"id": [1], "v": typed(pa.int32(), None)}))

    table.upsert(rows([2], v="123"))

    assert values(path) == {1: None, 2: "123"}


def test_a_list_that_comes_empty_inside_a_lists_first_values_waits_in_its_turn(path):
    table = Table.create(path, key="id")
    cells = [[{"sku": None}], [{"sku": "a", "codes": []}], [{"sku": "b", "codes": [7]}]]

    for key, cell in enumerate(cells):
        table.upsert(rows([key], v=cell))

    assert values(path) == {0: [{"sku": None, "codes": None}], 1: cells[1], 2: cells[2]}


def test_a_column_keeps_its_type_if_another_program_wrote_its_first_value(path):
    table = Table.create(path, key="id", deletion_vectors=False)
    table.upsert(pa.table({"id": [1], "v": typed(pa.string(), None)}))
    write_deltalake(path, pa.table({"id": [2], "v": ["00742"]}), mode="append")

    table.upsert(rows([3], v=5))

    assert values(path) == {1: None, 2: "00742", 3: "5"}


def test_a_maps_values_widen(path):
    table = Table.create(path, key="id")
    table.upsert(pa.table({"id": [1], "v": typed(pa.map_(pa.string(), pa.int8()), {"a": 1})}))

    table.upsert(rows([2], v={"b": 1000}))

    assert values(path) == {1: [("a", 1)], 2: [("b", 1000)]}


def test_local_times_are_not_taken_for_utc_unasked(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1], v=NOON))

    with pytest.raises(headrace.BadRows, match="alter TABLE --type v=timestamp'"):
        table.upsert(rows([2], v=NOON.replace(tzinfo=dt.UTC)))


def test_a_schemas_type_stays_if_the_first_values_fit_it(landing, path):
    create(path).upsert(pa.table({"id": [1], "v": typed(pa.decimal128(9, 2), None)}))

    load(landing, path, {"a.csv": "id,v\n2,0.10\n"})

    assert values(path) == {1: None, 2: Decimal("0.10")}


def test_a_compaction_does_not_bring_back_a_type_that_changed_while_it_ran(path, monkeypatch):
    table = Table.create(path, key="id")
    for key in range(3):
        table.upsert(rows([key]))
    retype(open_view(path), "v", pa.int64())
    before_next_commit(monkeypatch, lambda: retype(open_view(path), "v", pa.string()))

    table.compact()

    assert [pq.read_schema(file).field("v").type for file in live_files(path)] == [pa.string()]


def test_alter_declares_a_field_of_a_column_that_has_had_no_value(path):
    table = Table.create(path, key="id")
    table.upsert([{"id": 1, "p": None, "items": []}])
    for name in ("p.amt", "items.amt"):
        retype(open_view(path), name, pa.string())

    table.upsert([{"id": 2, "p": {"amt": 1}, "items": [{"amt": 2}]}])

    assert table.get({"id": 2}) == {"id": 2, "p": {"amt": "1"}, "items": [{"amt": "2"}]}


def test_files_of_one_commit_widen_each_other_but_lose_no_value(cli, landing, path):
    pq.write_table(
        pa.table({"id": typed(pa.int8(), 1), "v": [2**53 + 1]}), cli.folder / "a.parquet"
    )
    later = drop(landing, "b.csv", "id,v\n1000,2\n1001,0.5\n")

    done = cli("upsert", path, "a.parquet", later, "--key", "id", status=3)

    assert "--type v=double" in done.stderr
    assert values(path) == {1: 2**53 + 1, 1000: 2}


def test_alter_reaches_nested_fields_which_then_stay_as_declared(cli, path):
    table = Table.create(path, key="id")
    table.upsert([{"id": 1, "p": {"amt": 1, "n": 1}, "items": [{"qty": 1}], "tags": [1]}])
    changes = ["p.amt=double", "items.qty=short", "tags.element=string", "p.new=date"]

    cli("alter", path, *(f"--type={change}" for change in changes))

    assert table.schema.names == ["id", "p", "items", "tags"]
    assert json.dumps(table.get({"id": 1})) == (
        '{"id": 1, "p": {"amt": 1.0, "n": 1, "new": null}, "items": [{"qty": 1}], "tags": ["1"]}'
    )
    with pytest.raises(headrace.BadRows):
        table.upsert([{"id": 2, "items": [{"qty": 100_000}]}])
    assert table.upsert([{"id": 2, "p": {"n": 0.5}}]).inserted == 1


def test_a_nested_field_may_be_declared_before_it_has_come(cli, landing, path):
    file = drop(landing, "a.jsonl", [{"id": 1, "p": {"amt": 1}}])

    done = cli("upsert", path, file, "--key", "id", "--type", "p.amt=decimal(9,2)")

    assert Table.open(path).schema.field("p").type == pa.struct({"amt": pa.decimal128(9, 2)})
    assert "no file has had" not in done.stderr


def test_alter_mends_a_declared_key_but_does_not_make_it_text(path):
    table = Table.create(path, key="id", shards=3, schema=pa.schema({"id": pa.int8()}))
    table.upsert(rows(range(20)))
    with pytest.raises(headrace.BadRows):
        table.upsert(rows([1000]))

    retype(open_view(path), "id", pa.decimal128(10, 2))

    assert counts(table.upsert(rows([*range(20), 1000]))) == {"updated": 20, "inserted": 1}
    with pytest.raises(headrace.InvalidUsage, match="a key column"):
        retype(open_view(path), "id", pa.string())


@pytest.fixture
def large(path, monkeypatch):
    """Six files, each of which takes a step of its own."""
    monkeypatch.setattr(rewriting, "STEP_SECONDS", -1)
    table = create(path, options={"target_row_num": 10})
    table.upsert(rows(range(60), v=1))
    return table


def test_a_widening_resumes_after_a_crash_and_a_vacuum(path, large):
    written = []

    def write_file(rows):
        if len(written) == 4:
            written.append(None)
            raise KeyboardInterrupt
        written.append(rows)

    STAGING_ROWS.enable(write_file)
    with pytest.raises(KeyboardInterrupt):
        large.upsert(rows([0], v=0.5))
    assert len(all_copies(open_view(path))) == 4
    Table.open(path).delete(rows(range(5, 60, 10)))
    age(path, 30 * 86_400)
    Table.open(path).vacuum()

    Table.open(path).upsert(rows([0], v=0.5))

    assert len(written) == 4 + 1 + 2 + 1
    assert values(path) == {key: 1 if key else 0.5 for key in range(60) if key % 10 != 5}
    assert (all_copies(open_view(path)), large.verify().problems) == ([], ())


def test_a_loader_pauses_between_the_steps_of_a_widening(landing, path, large):
    drop(landing, "a.csv", "id,v\n0,0.5\n")
    worker = Landing(landing, path)
    worker.poll()

    assert worker.loader.load(lambda: True) == 1
    assert (values(path)[0], len(all_copies(open_view(path)))) == (1, 1)
    worker.run()
    assert values(path)[0] == 0.5


def test_files_that_are_older_than_a_column_are_not_rewritten_for_it(path, large):
    before = data_files(path)
    large.upsert(rows([100], v=1, new=1))

    large.upsert(rows([101], v=1, new=0.5))

    assert before <= {path / name for name in open_view(path).snapshot.files}
    assert values(path, "new") == dict.fromkeys(range(60)) | {100: 1, 101: 0.5}


def test_a_subscription_follows_a_key_that_widens(path):
    table = Table.create(path, key="id")
    table.upsert(pa.table({"id": typed(pa.int8(), 1, 2), "v": ["a", "b"]}))
    table.upsert(rows([10**25], v="c"))
    table.delete(rows([1]))
    copy = Table.create(path.with_name("copy"), key="id")

    for batch in headrace.subscribe(path, since=0):
        copy.upsert(batch.rows)

    assert values(path.with_name("copy")) == values(path) == {2: "b", 10**25: "c"}
