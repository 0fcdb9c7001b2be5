"""Aggregates and sequence groups. `test_every_rule` compares them with a model."""

import random
from decimal import Decimal

import pyarrow as pa
import pytest

from headrace import BadRows, InvalidInput, InvalidUsage, Table, TableExists
from headrace.inputs import streams
from support.entrances import ENTRANCES, create
from support.landing import load
from support.readers import by_key, read_deltalake, values
from support.rule_models import CombiningModel
from support.tables import before_next_commit, counts

SUM = {"aggregate": {"v": "sum"}}
MOST = 2**63 - 1


def add(*amounts, key=1):
    return [{"id": key, "v": amount} for amount in amounts]


@pytest.mark.parametrize("enter", ENTRANCES)
def test_a_record_that_would_overflow_is_a_reject_and_the_others_are_added(path, enter):
    create(path, shards=3, **SUM)
    others = [{"id": key, "v": 1} for key in range(2, 9)]
    enter(path, add(MOST - 5))

    rejects = enter(path, [*others, {"id": None, "v": 1}, *add(3, 7, 2), *others])

    assert values(path) == {1: MOST} | dict.fromkeys(range(2, 9), 2)
    (overflow,) = (reject for reject in rejects if "overflow" in reject.reason)
    assert "Adding 7 would overflow the sum in column 'v', of type long" in overflow.reason
    assert '"v": 7' in overflow.record


@pytest.mark.parametrize(
    ("kind", "large"),
    [
        (pa.int8(), -100),
        (pa.decimal128(4, 2), Decimal("60.25")),
        (pa.decimal128(38, 0), Decimal(9 * 10**37)),
        (pa.float32(), 2.0**127),
        (pa.float64(), 1e308),
    ],
)
def test_every_type_of_number_refuses_a_strict_write_that_overflows_it(path, kind, large):
    table = Table.create(path, "id", schema={"id": pa.int64(), "v": kind}, **SUM)
    table.upsert(add(large))

    with pytest.raises(BadRows, match=r"Row 2: Adding .* would overflow"):
        table.upsert(add(0, large))

    assert values(path) == {1: large}


def test_an_overflow_is_added_once_after_its_column_has_widened(path):
    table = Table.create(path, "id", schema={"id": pa.int64(), "v": pa.int8()}, **SUM)
    for amount in (100, 20, 20, 20, 1):
        table.upsert(add(amount), on_bad_rows="reject")
    assert table.replay_rejects().rejected == 2
    table.upsert(add(-20))
    assert (table.replay_rejects().rejected, values(path)) == (1, {1: 121})

    table.alter(types={"v": "long"})
    results = table.replay_rejects(), table.replay_rejects()

    assert values(path) == {1: 141}
    assert [result.rejected for result in results] == [0, 0]


def test_a_replayed_record_adds_to_a_newer_row_but_not_to_one_that_was_deleted_since(path):
    schema = {"id": pa.int64(), "v": pa.int64(), "note": pa.int8()}
    table = Table.create(path, "id", schema=schema, **SUM)
    table.upsert([{"id": key, "v": 5, "note": 999} for key in (1, 2, 3)], on_bad_rows="reject")
    table.delete([{"id": 2}])
    table.upsert([{"id": key, "v": 1, "note": 1} for key in (1, 2)])

    table.alter(types={"note": "long"})
    table.replay_rejects()

    assert (values(path), values(path, "note")) == ({1: 6, 2: 1, 3: 5}, {1: 1, 2: 1, 3: 999})


def test_a_sum_is_added_once_across_a_lost_race_and_a_repeated_write(path, monkeypatch):
    table = Table.create(path, "id", **SUM)
    table.upsert(add(1))
    before_next_commit(monkeypatch, lambda: Table.open(path).upsert(add(10)))

    table.upsert(add(100), idempotency_key="once")
    table.upsert(add(100), idempotency_key="once")

    assert values(path) == {1: 111}


def test_a_sum_gets_a_wide_type_and_one_bad_cell_does_not_make_it_text(path, tmp_path, landing):
    create(path, **SUM)
    worker = load(landing, path, {"a.csv": "id,v\n1,2\n1,oops\n1,\n1,0.5\n"})
    narrow = Table.create(tmp_path / "narrow", "id", **SUM)
    narrow.upsert(pa.table({"id": [1, 1], "v": pa.array([100, 100], pa.int8())}))

    assert (values(path), [reject.line for reject in worker.rejects]) == ({1: 2.5}, [3])
    assert narrow.get({"id": 1})["v"] == 200
    with pytest.raises(InvalidInput, match="is a sum, so it must be a number"):
        narrow.alter(types={"v": "string"})


def test_nan_is_passed_over_as_null_is(path):
    table = Table.create(path, "id", aggregate={"v": "sum", "w": "max"})

    table.upsert([{"id": 1, "v": v, "w": v} for v in (1.5, float("nan"), 2.0)])

    assert table.get({"id": 1}) == {"id": 1, "v": 3.5, "w": 2.0}


def test_two_feeds_share_a_row_and_neither_is_told_that_it_nulled_the_others_columns(path):
    table = Table.create(path, "id", sequence_groups={"crm_at": "name", "Paid_At": ["plan"]})
    table.upsert([{"id": 1, "crm_at": "10", "name": "Ada"}])

    billed = table.upsert([{"id": 1, "paid_at": 1, "plan": "pro"}])
    late = table.upsert([{"id": 1, "crm_at": "9", "name": "A."}])

    assert table.get({"id": 1}) == {
        "id": 1,
        "crm_at": "10",
        "name": "Ada",
        "paid_at": 1,
        "plan": "pro",
    }
    assert (billed.nulled_columns, counts(late), late.version) == ((), {"stale": 1}, billed.version)


@pytest.mark.parametrize("sequence", [(), ("at",)])
def test_a_long_stream_of_few_keys_is_added_up_as_the_model_does(path, monkeypatch, sequence):
    monkeypatch.setattr(streams, "CHUNK_ROWS", 30)
    schema = pa.schema({"id": pa.int64(), "at": pa.int64(), "v": pa.int8(), "w": pa.int64()})
    aggregate, pick = {"v": "sum", "w": "first"}, random.Random(2)
    table = Table.create(path, "id", sequence=sequence, schema=schema, aggregate=aggregate)
    model = CombiningModel(schema.names, sequence, aggregate, most=127)
    for _ in range(2):
        keys = pick.choices(range(12), [60, 20, *[1] * 10], k=400)
        records = [
            {"id": key, "at": n + pick.randrange(99), "v": pick.randint(-50, 60), "w": n}
            for n, key in enumerate(keys)
        ]
        rows = pa.Table.from_pylist(records, schema).to_reader(9)
        result = table.upsert(rows, on_bad_rows="reject")

        assert result.rejected
        assert counts(result) == model.apply("upsert", records)
        assert by_key(read_deltalake(path)) == model.rows


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"scd2": True, **SUM}, "both scd2 and aggregate"),
        ({"scd2": True, "sequence_groups": {"a": "b"}}, "both scd2 and sequence groups"),
        ({"scd2_ignore": "v"}, "needs scd2"),
        ({"scd2": "yes"}, "True or False"),
        ({"scd2": True, "scd2_ignore": "ID"}, "both in the key and ignored by scd2"),
        ({"scd2": True, "partition_by": "__END_AT"}, "fills in __END_AT by itself"),
        ({"aggregate": {"v": "summ"}}, "did you mean 'sum'"),
        ({"aggregate": ["v"]}, "must be a dict"),
        ({"aggregate": {"id": "max"}}, "both in the key and aggregated"),
        ({"sequence": "v", **SUM}, "both in the sequence and aggregated"),
        ({"partition_by": "v", **SUM}, "would move with every record"),
        ({"schema": {"id": pa.int64(), "v": pa.string()}, **SUM}, "must be a number"),
        ({"sequence_groups": {"a": []}}, "has no columns"),
        ({"sequence_groups": {"a": "v", "b": "v"}}, "group of 'a' and in the group of 'b'"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_with_its_reason(path, keywords, reason):
    with pytest.raises(InvalidUsage, match=reason):
        Table.create(path, "id", **keywords)

    assert not path.exists()


def test_a_table_keeps_the_rules_that_it_was_created_with(path, cli):
    (cli.folder / "a.csv").write_text("id,v\n1,2\n")
    cli("upsert", path, "a.csv", "--key", "id", "--aggregate", "v=sum")
    cli("upsert", path, "a.csv")

    refused = cli("upsert", path, "a.csv", "--aggregate", "v=max", status=2)

    assert "was created with --aggregate v=sum" in refused.stderr
    assert Table.create(path, "id", aggregate={"V": "SUM"}, exist_ok=True).get({"id": 1})["v"] == 4
    with pytest.raises(TableExists, match="aggregate="):
        Table.create(path, "id", exist_ok=True)


@pytest.mark.parametrize(
    ("rule", "notice"),
    [
        ({"aggregate": {"click": "sum"}}, "'click' to aggregate; did you mean 'clicks'?"),
        ({"aggregate": {"total": "sum"}}, "'total' to aggregate; check its spelling."),
        ({"sequence_groups": {"crmat": ["name"]}}, "sequence group; did you mean 'crm_at'?"),
        ({"sequence_groups": {"crm_at": ["nmae"]}}, "of 'crm_at'; did you mean 'name'?"),
        ({"scd2": True, "scd2_ignore": ["clikcs"]}, "to ignore; did you mean 'clicks'?"),
    ],
)
def test_a_misspelt_column_of_a_rule_has_a_notice(path, rule, notice):
    table = Table.create(path, key="id", **rule)

    result = table.upsert([{"id": 1, "clicks": 4, "name": "Ada", "crm_at": 2}])

    assert result.notices[0].endswith(notice)


def test_a_groups_values_without_its_sequence_have_a_notice_and_another_feeds_have_none(path):
    groups = {"crm_at": ["name"], "billed_at": ["plan"]}
    table = Table.create(path, key="id", sequence_groups=groups)
    crm, billing = {"id": 1, "CRM_at": 1, "name": "Ada"}, {"id": 1, "billed_at": 1, "plan": "pro"}

    for sound in [crm], [billing], [crm, billing]:
        assert table.upsert(sound).notices == ()
    for lacking in [{"id": 1, "name": "Bo"}], [crm, {"id": 2, "name": "Bo"}]:
        (notice,) = table.upsert(lacking).notices
        assert "but none for 'crm_at' itself" in notice
