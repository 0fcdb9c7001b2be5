import datetime as dt
import json
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import Table
from headrace.table.admin.replay import replay_rejects
from headrace.table.journals.rejects import read_rejects
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.retyping import retype
from support.files import drop
from support.landing import load
from support.model import Model
from support.readers import by_key, read_deltalake, values
from support.tables import before_next_commit, open_view, table_with_clock

NUMBERS = pa.schema({"id": pa.int64(), "n": pa.int64(), "v": pa.int64()})


def replay(path, clock=None, **types):
    store = open_view(path, clock)
    for name, kind in types.items():
        retype(store, name, kind)
    totals, _ = replay_rejects(StandaloneWriter(store))
    return +totals


def left(path):
    store = open_view(path)
    return [kept.reject.record for kept in read_rejects(store.storage, store.state, 0)]


records = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 2), st.booleans()), min_size=1, max_size=5
)
histories = st.lists(
    st.tuples(st.sampled_from(["upsert", "upsert", "delete"]), records), min_size=1, max_size=5
)


@pytest.mark.parametrize("sequence", [[], ["n"]])
@settings(max_examples=30)
@given(history=histories)
def test_a_replay_leaves_what_the_table_would_hold_had_nothing_been_rejected(
    tmp_path_factory, sequence, history
):
    path = tmp_path_factory.mktemp("replay") / "table"
    table = Table.create(path, key="id", sequence=sequence, schema=NUMBERS)
    model, arrival = Model(NUMBERS.names, sequence), 0
    for operation, batch in history:
        rows = []
        for key, n, is_bad in batch:
            arrival += 1
            # With a sequence, each record has its own, in no order.
            rows.append({"id": key, "n": n * 100 + arrival, "v": f"{'x' * is_bad}{arrival}"})
        getattr(table, operation)(rows, on_bad_rows="reject")
        model.apply(operation, rows)

    replay(path, v=pa.string())

    assert by_key(read_deltalake(path)) == model.rows
    assert (left(path), replay(path)) == ([], {})


def test_a_row_that_still_does_not_fit_is_kept_once_and_can_be_replayed_later(path):
    table = Table.create(path, key="id", schema=NUMBERS)
    table.upsert([{"id": 1, "v": "a"}, {"id": 1, "n": "b"}, {"v": 3}], on_bad_rows="reject")

    assert replay(path, v=pa.string()) == {"inserted": 1}
    assert len(left(path)) == 2
    assert replay(path, n=pa.string()) == {"updated": 1}
    assert (table.get({"id": 1})["n"], len(left(path))) == ("b", 1)


def test_a_later_row_wins_a_tie_of_sequences(path):
    table = Table.create(path, key="id", sequence="n", schema=NUMBERS)
    table.upsert([{"id": 1, "n": 5, "v": "bad"}], on_bad_rows="reject")
    table.upsert([{"id": 1, "n": 5, "v": 7}])

    assert replay(path, v=pa.string()) == {"stale": 1}
    assert values(path) == {1: "7"}


def test_a_delete_outlasts_its_tombstone(path, clock):
    table = table_with_clock(path, clock, key="id", sequence="n", schema=NUMBERS)
    table.upsert([{"id": 1, "n": 1, "v": "bad"}], on_bad_rows="reject")
    table.delete([{"id": 1, "n": 2}])
    clock.now += 8 * 86400

    assert replay(path, clock, v=pa.string()) == {"stale": 1}
    assert values(path) == {}


def test_a_write_that_races_the_replay_is_not_overwritten(path, monkeypatch):
    table = Table.create(path, key="id", schema=NUMBERS)
    table.upsert([{"id": 1, "v": "old"}, {"id": 2, "v": "kept"}], on_bad_rows="reject")
    retype(open_view(path), "v", pa.string())
    before_next_commit(monkeypatch, lambda: table.upsert([{"id": 1, "v": "new"}]))

    assert replay(path) == {"inserted": 1, "stale": 1}
    assert values(path) == {1: "new", 2: "kept"}


def test_a_replayed_row_keeps_its_exact_values_and_a_patch_stays_a_patch(path):
    exact = {"raw": b"\xff\0", "price": Decimal("1.10"), "at": dt.datetime(2026, 1, 2, 3, 4, 5, 6)}
    table = Table.create(path, key="id")
    table.upsert([{"id": 1, "v": 1, "name": "Ada", **exact}])
    table.upsert([{"id": 2, "v": "x", **exact}], on_bad_rows="reject")
    table.patch([{"id": 1, "v": "y"}], on_bad_rows="reject")

    replay(path, v=pa.string())

    assert table.get({"id": 1}) == {"id": 1, "v": "y", "name": "Ada", **exact}
    assert table.get({"id": 2}) == {"id": 2, "v": "x", "name": None, **exact}


def test_a_landed_row_is_kept_raw_and_replayed_in_its_files_locale(landing, path):
    text = 'id;v;price\n1;1;1.234,5\n2;"é";2.000\n'.encode("cp1252")
    load(landing, path, {"1.csv": "id;v;price\n0;0;0,5\n", "2.csv": text})
    load(landing, path, {"3.jsonl": '{"id": 3,   "v": "x"}\n'})

    assert left(path) == ['2;"é";2.000', '{"id": 3,   "v": "x"}']
    replay(path, v=pa.string())
    assert values(path, "price") == {0: 0.5, 1: 1234.5, 2: 2000, 3: None}


def test_the_command_replays_into_a_table_whose_first_rows_were_all_bad(cli, tmp_path, path):
    file = drop(tmp_path, "a.csv", "id,v\n1,a\n2,b\n3,c,d\n")
    cli("upsert", path, file, "--key", "id", "--type", "v=long", status=3)
    cli("upsert", path, drop(tmp_path, "b.csv", "id,v\n2,5\n"))
    cli("alter", path, "--type", "v=string")

    done = cli("rejects", path, "--replay", status=3)

    assert done.stdout == (
        "Replayed 2 rows: 1 inserted, 0 updated, 0 deleted, 1 skipped as stale. 1 reject left.\n"
    )
    assert values(path) == {1: "a", 2: "5"}
    assert json.loads(cli("rejects", path, "--json").stdout)["record"] == "3,c,d"


def test_a_row_that_a_later_patch_changed_in_part_is_neither_applied_nor_dropped(path):
    table = Table.create(path, key="id", schema=NUMBERS)
    table.upsert([{"id": 1, "v": "rejected"}], on_bad_rows="reject")
    table.patch([{"id": 1, "n": 2}])

    assert (replay(path, v=pa.string()), len(left(path))) == ({}, 1)
    table.upsert([{"id": 1, "n": 2, "v": "whole"}])
    assert (replay(path), left(path), values(path)) == ({"stale": 1}, [], {1: "whole"})


def test_a_stale_record_overtakes_nothing(path):
    table = Table.create(path, key="id", sequence="n", schema=NUMBERS)
    records = [{"id": 1, "n": n, "v": v} for n, v in [(4, "1"), (4, "wins"), (1, "2")]]
    table.upsert(records, on_bad_rows="reject")

    replay(path, v=pa.string())

    assert values(path) == {1: "wins"}


def test_a_row_that_was_corrected_by_hand_leaves_the_list_and_a_newer_one_stays(path):
    table = Table.create(path, key="id", sequence="n", schema=NUMBERS)
    table.upsert([{"id": 1, "n": 1, "v": "x"}, {"id": 2, "n": 9, "v": "y"}], on_bad_rows="reject")
    table.upsert([{"id": 1, "n": 1, "v": 5}, {"id": 2, "n": 1, "v": 6}])

    assert (replay(path), len(left(path)), values(path)) == ({"stale": 1}, 1, {1: 5, 2: 6})


def test_a_replayed_row_is_read_as_the_rest_of_its_column_was(landing, path):
    load(landing, path, {"1.csv": "id;p;v;ver\n0;0.5;0;a\n"})
    load(landing, path, {"2.csv": "id;p;v;w\n2;1.234;x;2.1\n3;2,5;2;2.2\n4;1.234;3;2.3\n"})

    replay(path, v=pa.string())

    assert values(path, "p") == {0: 0.5, 2: 1234, 3: 2.5, 4: 1234}
