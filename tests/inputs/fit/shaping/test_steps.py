"""Renaming, deriving and filtering, for upserts, patches and deletes."""

import datetime as dt
import json
import logging
import random

import pyarrow as pa
import pytest

from headrace import BadRows, InvalidUsage, MissingColumn, Table
from headrace.inputs import streams
from headrace.inputs.batch import Operation
from headrace.inputs.fit.conform import conform, shaped
from headrace.inputs.rows import batch_from_rows
from support.entrances import by_file, by_json_lines, create
from support.rig import Rig
from support.shaping import ALL_ENTRANCES, all_counts, by_parquet, column, digest, stored
from support.tables import open_view

EVERY_STEP = {
    "rename": {"Cust No": "id"},
    "derive": {"day": "CAST(created_at AS DATE)", "email": "LOWER(email)"},
    "where": "country = 'DE'",
    "hash": ["email"],
    "drop": ["ssn", "created_at"],
}


def customer(number, country="DE", **more):
    cells = {"created_at": "2026-03-01T10:00:00Z", "email": "Ada@x.de", "ssn": "078-05-1120"}
    return {"Cust No": number, "country": country, **cells, **more}


@pytest.mark.parametrize("enter", ALL_ENTRANCES)
def test_every_entrance_applies_every_step(path, enter):
    create(path, shards=2, partition_by="day", **EVERY_STEP)

    assert not enter(path, [customer(1), customer(2), customer(3, "FR"), customer(None, None)])
    assert not enter(path, [customer(2, "FR")])

    row = {"id": 1, "country": "DE", "day": dt.date(2026, 3, 1), "email": digest("ada@x.de")}
    assert stored(path) == {1: row}


def test_shaping_again_changes_nothing(path):
    create(path, **EVERY_STEP)
    view, records = open_view(path), [customer(1), customer(2, "FR"), customer(3, created_at="x")]
    schema, roles = view.snapshot.schema, view.roles
    raw = batch_from_rows(records, Operation.UPSERT, lambda: schema)

    once, twice = (conform(b, schema, roles) for b in ([raw], shaped([raw], schema, roles)[0]))

    assert (once.rows, once.rejects) == (twice.rows, twice.rejects)
    assert (len(once.rows), len(once.rejects)) == (2, 1)


def test_records_may_use_either_name_but_not_both(path):
    table = create(path, rename={"no": "id", "Name": "name"})
    records = [{"no": 1, "Name": "a"}, {"id": 2, "Name": "b"}, {"no": 3, "id": 4}]

    (reject,) = table.upsert(records, on_bad_rows="reject").rejects

    assert column(path, "name") == {1: "a", 2: "b"}
    assert "'no' and 'id', which are renamed to one column" in reject.reason
    assert table.replay_rejects().rejected == 1
    assert table.delete([{"no": 1}, {"id": 2}]).deleted == 2


@pytest.mark.parametrize(
    "shaping", [{"rename": {"No": "id"}}, {"derive": {"id": "No + 0"}, "drop": "No"}]
)
def test_a_header_is_found_below_a_title_by_what_the_key_is_made_from(path, shaping):
    create(path, **shaping)

    assert not by_file(path, "csv", "Monthly report\n\nNo;v\n1;a\n")
    assert not by_file(path, "csv", "No;v\n")

    assert stored(path) == {1: {"id": 1, "v": "a"}}
    assert "lacks the key column" in by_file(path, "csv", "other;v\n")[0].reason


def test_a_delete_gives_the_derived_key_or_what_it_is_made_from(path):
    derive = {"id": "CONCAT(region, '-', no)", "half": "n / 2"}
    table = create(path, derive=derive, where="n > 0", drop="no")
    table.upsert([{"region": "DE", "no": no, "n": 4} for no in range(5)])

    assert table.delete([{"id": "DE-0"}]).deleted == 1
    assert table.delete(pa.table({"region": ["DE"], "no": [1]})).deleted == 1
    mixed = [{"id": "DE-2", "region": "DE"}, {"region": "DE", "no": 3, "n": "junk"}]
    assert table.delete(mixed).deleted == 2
    with pytest.raises(MissingColumn, match="lacks the column 'region'"):
        table.delete([{"n": 4}])

    assert table.get({"id": "DE-4"}) == {"id": "DE-4", "region": "DE", "n": 4, "half": 2}
    assert set(stored(path)) == {"DE-4"}


def test_a_patch_derives_from_all_the_inputs_or_from_none(path):
    table = create(path, derive={"total": "price * count", "tag": "id || note"})
    table.upsert([{"id": n, "price": 2, "count": 3, "note": "a", "v": 0} for n in (1, 2, 3)])
    patches = [{"id": 1, "v": 1}, {"id": 2, "price": 5, "count": 2}, {"id": 3, "price": 9}]

    (reject,) = table.patch(patches, on_bad_rows="reject").rejects
    table.patch(pa.table({"id": [3], "note": ["b"]}))

    assert column(path, "total") == {1: 6, 2: 10, 3: 6}
    assert column(path, "tag") == {1: "1a", 2: "2a", 3: "3b"}
    assert "reads 'price', 'count', and this change leaves some out" in reject.reason


def test_a_patch_must_decide_where(path):
    table = create(path, where="country = 'DE'")
    table.upsert([{"id": n, "country": "DE", "v": 0} for n in (1, 2)])

    with pytest.raises(BadRows, match="where reads 'country'"):
        table.patch([{"id": 9, "v": 1}])
    result = table.patch([{"id": 1, "country": "FR"}, {"id": 2, "country": "DE"}])

    assert all_counts(result) == {"updated": 1, "deleted": 1, "filtered": 1}
    assert column(path, "v") == {2: 0}


def test_a_value_that_debezium_leaves_out_leaves_what_is_derived_from_it(path):
    def event(op, lsn, **after):
        row = {"before": after, "after": None} if op == "d" else {"before": None, "after": after}
        return {"op": op, "source": {"lsn": lsn}, **row}

    shaping = {"derive": {"size": "LENGTH(body)"}, "where": "n > 0", "hash": "body"}
    create(path, sequence="source.lsn", options={"format": "debezium"}, **shaping)
    events = [event("r", 1, id=n, n=n - 1, body="long") for n in (1, 2, 3)]
    events += [event("u", 2, id=2, n=5, body="__debezium_unavailable_value"), event("d", 3, id=3)]

    assert not by_json_lines(path, events)

    assert stored(path) == {
        2: {"id": 2, "n": 5, "body": digest("long"), "size": 4, "source.lsn": 2}
    }


def test_a_filtered_row_is_never_absent_or_stale_and_keeps_its_place_in_the_sequence(path):
    table = create(path, sequence="n", where="ok")
    table.upsert([{"id": key, "n": 5, "ok": True} for key in (1, 2)])
    left_out = [(1, 6, False), (2, 4, False), (3, 6, None)]

    result = table.upsert([{"id": key, "n": n, "ok": ok} for key, n, ok in left_out])
    late = table.upsert([{"id": 3, "n": 5, "ok": True}])

    assert (all_counts(result), all_counts(late)) == ({"filtered": 3, "deleted": 1}, {"stale": 1})
    assert set(stored(path)) == {2}


def test_a_filtered_row_is_only_filtered_whatever_its_key_and_cells(path, tmp_path):
    table = create(path, where="kind = 'order'", derive={"half": "n / 2"})
    (file := tmp_path / "a.csv").write_text(
        "id,kind,n\n1,order,4\nsubtotal,sum,x\n,sum,\n2,sum,y\n"
    )

    assert all_counts(table.load([file])) == {"inserted": 1, "filtered": 3}
    assert all_counts(table.load([file])) == {"updated": 1, "filtered": 3}
    assert stored(path) == {1: {"id": 1, "kind": "order", "n": 4, "half": 2}}


def test_each_push_has_its_own_counts_on_several_groups(redis_server, path):
    rig = Rig(redis_server, path, groups=2, where="v > 0")
    pushes = [
        [{"id": n, "v": n % 2} for n in range(20)],
        [{"id": n, "v": 0} for n in (1, 2, 3, None)],
        [{"id": 50, "v": 1}],
    ]

    receipts = [rig.client.upsert("t", rows) for rows in pushes]

    assert [all_counts(rig.wait(receipt)) for receipt in receipts] == [
        {"inserted": 10, "filtered": 10},
        {"deleted": 2, "filtered": 4},
        {"inserted": 1},
    ]


def test_a_long_stream_is_shaped_and_counted_as_one_batch_is(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_ROWS", 50)
    ids = [None if n % 21 == 0 else n % 130 for n in range(400)]
    rows = pa.table({"no": ids, "a": [n % 7 for n in range(400)], "s": ["x"] * 400})
    shaping = {"rename": {"no": "id"}, "derive": {"v": "6 / (a - 1)"}, "where": "a > 0"}
    tables = [create(tmp_path / name, hash="s", drop="a", **shaping) for name in "ab"]

    whole, streamed, repeated = (
        table.upsert(given, on_bad_rows="reject", idempotency_key="k")
        for table, given in zip(
            [*tables, tables[0]], [rows, rows.to_reader(), rows.to_reader()], strict=True
        )
    )

    assert all_counts(whole) == all_counts(streamed) == all_counts(repeated)
    assert (whole.filtered, whole.rejected, repeated.repeated) == (58, 57, True)
    assert stored(tmp_path / "a") == stored(tmp_path / "b")


def test_a_sync_compares_the_shaped_rows(path, tmp_path):
    table = create(path, **EVERY_STEP)
    table.upsert([customer(number) for number in (1, 2, 3, 4)])
    lines = [json.dumps(customer(1)), json.dumps(customer(2, "FR")), '{"Cust No": 3, "ssn": ', "{}"]
    (file := tmp_path / "export.jsonl").write_text("\n".join(lines) + "\n")

    result = table.load([file], mode="sync")

    assert (result.unchanged, result.deleted, result.filtered, result.rejected) == (1, 2, 2, 1)
    assert set(stored(path)) == {1, 3}


@pytest.mark.parametrize("seed", range(6))
def test_the_boundaries_of_batches_change_nothing(path, seed):
    chance = random.Random(seed)
    derive = {"id": "region || '-' || code", "share": "COALESCE(12 / parts, -1)"}
    table = create(
        path,
        shards=2,
        sequence="n",
        rename={"seq": "n"},
        derive=derive | {"zone": "SUBSTR(zip, 1, 2)"},
        where="score >= 10 OR vip",
        hash="mail",
        drop=["code", "parts", "zip", "score"],
    )
    table.alter(types={"share": "double"})
    choices = {
        "region": ["DE", "FR"],
        "code": ["1.10", "1.1", "007", "x"],
        "seq": range(5),
        "parts": [None, 0, 3, 1.5],
        "zip": [None, "01234", "12345"],
        "score": [None, 9, 10, 100.5],
        "vip": [None, True, False],
        "mail": [None, "a@b", "10"],
    }
    records = [{name: chance.choice(c) for name, c in choices.items()} for _ in range(60)]
    records.insert(0, {name: cells[-1] for name, cells in choices.items()})
    model, newest, rejected = {}, {}, 0
    for r in records:
        key, is_kept = f"{r['region']}-{r['code']}", (r["score"] or 0) >= 10 or r["vip"]
        if is_kept and r["parts"] == 0:
            rejected += 1
        elif r["seq"] >= newest.get(key, 0):
            newest[key] = r["seq"]
            model.pop(key, None)
            if is_kept:
                cells = {"share": 12 / r["parts"] if r["parts"] else -1, "n": r["seq"]}
                cells |= {
                    "zone": r["zip"] and r["zip"][:2],
                    "mail": r["mail"] and digest(r["mail"]),
                }
                model[key] = {"id": key, "region": r["region"], "vip": r["vip"], **cells}

    while records:
        size, enter = chance.choice([1, 1, 2, 9]), chance.choice(ALL_ENTRANCES)
        some, records = records[:size], records[size:]
        if enter.__name__.startswith(("by_json", "by_library", "by_push")):
            some = [{name: c for name, c in r.items() if c is not None} for r in some]
        enter(path, some)

    assert stored(path) == model
    assert len(table.rejects()) == rejected


def test_a_partition_for_nearly_every_row_is_noticed_once(tmp_path, caplog):
    start = dt.datetime(2026, 3, 1)
    rows = [{"id": n, "at": start + dt.timedelta(minutes=n)} for n in range(60)]
    fine = create(tmp_path / "fine", partition_by="at")
    daily = create(tmp_path / "daily", partition_by="day", derive={"day": "CAST(at AS DATE)"})

    with caplog.at_level(logging.WARNING):
        (notice,) = fine.upsert(rows).notices
        fine.upsert(rows)
        assert not daily.upsert(rows).notices

    assert "--derive 'day=CAST(at AS DATE)' --partition-by day" in notice
    assert caplog.messages == [notice]


def test_a_parquet_file_has_a_path_too(path):
    create(path, derive={"file": "_file"})

    by_parquet(path, [{"id": 1}])
    Table.open(path).patch([{"id": 1, "v": 1}])

    assert column(path, "file") == {1: "0.parquet"}


def test_a_filtered_row_ends_a_history_and_a_hash_starts_no_version(path):
    table = create(path, sequence="n", scd2=True, where="ok", hash="mail")

    result = table.upsert([{"id": 1, "n": n, "mail": "a", "ok": n < 3} for n in (1, 2, 3)])

    (row,) = table.to_arrow().to_pylist()
    assert (row["__START_AT"], row["__END_AT"], row["mail"]) == (1, 3, digest("a"))
    assert (result.deleted, result.filtered) == (1, 1)


def test_a_sum_that_overflows_is_rejected_shaped_and_replayed_once(path):
    schema = pa.schema({"id": pa.int64(), "n": pa.int8()})
    shaping = {"derive": {"n": "n * 2"}, "where": "n > 0", "hash": "mail"}
    table = create(path, schema=schema, aggregate={"n": "sum"}, **shaping)
    records = [{"id": key, "n": n, "mail": "a"} for key, n in [(None, 0), (1, 50), (1, 40)]]

    result = table.upsert(records, on_bad_rows="reject")
    table.alter(types={"n": "long"})
    table.replay_rejects()

    assert all_counts(result) == {"inserted": 1, "filtered": 1, "rejected": 1}
    assert stored(path) == {1: {"id": 1, "n": 180, "mail": digest("a")}}


def test_a_renamed_map_takes_a_dict(path):
    schema = pa.schema({"id": pa.int64(), "tags": pa.map_(pa.string(), pa.int64())})
    table = create(path, schema=schema, rename={"Labels": "tags"})

    table.upsert([{"id": 1, "Labels": {"a": 1}}])

    assert column(path, "tags") == {1: [("a", 1)]}


def test_a_blank_sequence_of_dms_is_doubted_under_its_old_name(path):
    create(path, sequence="n", rename={"Seq": "n"}, options={"format": "dms"})

    (reject,) = by_file(path, "csv", "Op,id,Seq\nI,1,5\nD,1,0\n")

    assert "deletes nothing" in reject.reason


def test_a_sequence_is_derived_from_debeziums_envelope(path):
    create(path, sequence="n", derive={"n": "source.lsn + 1"}, options={"format": "debezium"})

    assert not by_json_lines(path, [{"op": "c", "after": {"id": 1}, "source": {"lsn": 4}}])

    assert column(path, "n") == {1: 5}


def test_deletes_by_where_that_may_surprise_are_noticed(tmp_path):
    sums = create(tmp_path / "a", where="NOT is_bot", aggregate={"n": "sum"})
    plain = create(tmp_path / "b", where="country = 'DE'")

    assert not sums.upsert([{"id": 1, "n": 1, "is_bot": False}]).notices
    assert not plain.upsert([{"id": 1, "country": "DE"}, {"id": 2, "country": "FR"}]).notices
    (of_totals,) = sums.upsert([{"id": 1, "n": 1, "is_bot": True}]).notices
    (of_lacking,) = plain.upsert([{"id": 1}]).notices

    assert "with its totals" in of_totals
    assert "Records without 'country'" in of_lacking


@pytest.mark.parametrize(
    "shaping",
    [
        {"where": "name <> ''"},
        {"derive": {"loud": "UPPER(name)"}},
        {"derive": {"plan": "UPPER(name)"}},
        {"derive": {"n": "LENGTH(name)"}, "where": "n > 0", "drop": "n"},
    ],
)
def test_only_its_own_group_may_be_derived_from_a_groups_column(tmp_path, shaping):
    groups = {"crm_at": ["name", "short"], "billed_at": ["plan"]}

    with pytest.raises(InvalidUsage, match="'name' of the sequence group 'crm_at'"):
        create(tmp_path / "a", sequence_groups=groups, **shaping)
    table = create(tmp_path / "b", sequence_groups=groups, derive={"short": "CONCAT(name, '!')"})
    table.upsert([{"id": 1, "crm_at": 1, "name": "Ann"}])
    result = table.upsert([{"id": 1, "billed_at": 1, "plan": "gold"}])

    assert (table.get({"id": 1})["short"], list(result.notices)) == ("Ann!", [])
