"""Renaming and dropping columns, by a rewrite and by column mapping."""

import datetime as dt
import json
import re
import threading

import pyarrow as pa
import pytest

import headrace
from headrace import Table
from headrace.inputs.fit.shaping.sql import with_names
from headrace.table.core.columns.versions import todays_names
from headrace.table.core.transaction import STAGING_ROWS
from headrace.table.journals.copies import all_copies
from headrace.table.write.columns import rewriting
from headrace.table.write.ingest import IngestPolicy
from support.files import drop
from support.mapping import change_columns
from support.readers import READERS, by_key, read_duckdb
from support.tables import before_next_commit, counts, open_view, rows

SWAP = {"a": "b", "b": "a"}
ONE_PIECE_A_COMMIT = IngestPolicy(commit_bytes=1, refuses_pieces=False)


@pytest.fixture(params=[False, True], ids=["rewritten", "mapped"])
def create(request, path):
    def create(key="id", options=None, **keywords):
        options = {"column_mapping": request.param} | (options or {})
        return Table.create(path, key=key, options=options, **keywords)

    create.is_mapped = request.param
    return create


def stored(path, key="id"):
    """Return the rows as an outside reader finds them, once the table has been found sound."""
    table = Table.open(path)
    assert table.verify().problems == ()
    found, snapshot = by_key(table.to_arrow(), key), open_view(path).snapshot
    if not (snapshot.mapping and snapshot.mapping.partition_columns):  # DuckDB has nulls in those.
        assert by_key(read_duckdb(path), key) == found
    return {k: {n: v for n, v in row.items() if n != key} for k, row in found.items()}


@pytest.mark.parametrize("read", READERS)
def test_every_reader_finds_the_new_names_after_a_rewrite(path, read):
    table = Table.create(path, key="id", partition_by="p")
    table.upsert(rows(range(4), p="x", a=1, gone="g"))
    table.delete(rows([3]))

    table.alter(rename_columns={"id": "no", "p": "part", "a": "A"}, drop_columns="gone")

    assert by_key(read(path), "no") == {n: {"no": n, "part": "x", "A": 1} for n in range(3)}


def test_only_a_table_without_mapping_is_rewritten_and_a_dry_run_says_so(create, path):
    table = create(options={"target_row_num": 2}, deletion_vectors=False)
    table.upsert(rows(range(4), a=1))
    table.upsert(rows([4], a=2, late="x"))
    version, files = table.version, set(open_view(path).snapshot.files)

    foreseen = table.alter(rename_columns={"LATE": "later"}, dry_run=True)
    assert table.version == version
    done = table.alter(rename_columns={"LATE": "later"})

    replaced = len(files - set(open_view(path).snapshot.files))
    assert foreseen.files_rewritten == done.files_rewritten == replaced == (not create.is_mapped)
    assert (done.renamed, done.version) == ({"late": "later"}, version + 1)
    assert table.to_arrow(version).column_names == ["id", "a", "late"]


def test_mapping_is_turned_on_only_when_asked_and_never_off(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1], a=1))
    table.alter(rename_columns={"a": "b"})
    assert open_view(path).snapshot.mapping is None

    result = table.alter(options={"column_mapping": True}, rename_columns={"b": "c"})

    assert (result.files_rewritten, stored(path)) == (0, {1: {"c": 1}})
    with pytest.raises(headrace.InvalidUsage, match="cannot be turned off"):
        table.alter(options={"column_mapping": False})


def test_roles_types_and_tombstones_follow_their_columns(create, path):
    table = create(sequence="at", partition_by="p", shards=2)
    narrow = pa.table({"id": pa.array(range(6), pa.int8()), "at": [5] * 6, "p": [*"xyxyxy"]})
    table.upsert(narrow)
    table.alter(types={"id": "decimal(20,2)", "d": "double"})
    table.delete(rows([0], at=7))

    table.alter(rename_columns={"id": "no", "at": "seq", "p": "part", "d": "e"})
    batch = [{"no": no, "seq": seq, "part": "z", "e": 1} for no, seq in [(0, 6), (1, 4), (2, 6)]]

    assert counts(table.upsert(batch)) == {"stale": 2, "updated": 1}
    assert counts(Table.open(path).upsert(batch[2:])) == {"updated": 1}
    assert table.get({"no": 2}) == {"no": 2, "seq": 6, "part": "z", "e": 1.0}
    assert [row["part"] for _, row in sorted(stored(path, "no").items())] == [*"yzyxy"]
    assert set(open_view(path).definition.types) == {"no", "e"}


def test_input_may_keep_the_old_names_and_is_told_so(create, path):
    table = create()
    table.upsert(rows([1, 2, 3], a=1, gone="g"))
    table.alter(rename_columns={"id": "no", "a": "b"}, drop_columns=["gone"])
    table.alter(rename_columns={"b": "c"}, drop="other")

    result = table.upsert([{"id": 1, "a": 2, "gone": "h"}, {"no": 4, "c": 4}])
    table.patch([{"id": 2, "b": 3}])
    table.delete([{"id": 3}])

    assert stored(path, "no") == {1: {"c": 2}, 2: {"c": 3}, 4: {"c": 4}}
    assert [notice.split("'")[1] for notice in result.notices] == ["id", "a", "gone"]
    with pytest.raises(headrace.BadRows, match="renamed to one column"):
        table.upsert([{"no": 1, "a": 1, "c": 2}])


def test_an_old_name_becomes_a_new_and_empty_column_when_it_is_declared(create, path):
    table = create()
    table.upsert(rows([1], a=1, gone="g"))
    table.alter(rename_columns={"a": "b"}, drop_columns=["gone"])

    result = table.alter(types={"a": "long", "gone": "string"})
    table.upsert(rows([2], a=2, b=3, gone="h"))

    assert stored(path) == {1: {"b": 1, "a": None, "gone": None}, 2: {"b": 3, "a": 2, "gone": "h"}}
    assert "no longer stored as 'b'" in result.notices[0]


def test_a_column_may_take_the_name_of_one_that_goes_in_the_same_commit(create, path):
    table = create()
    table.upsert(rows([1], a="old", b=1))
    table.upsert(rows([2], a="old"))

    result = table.alter(rename_columns={"b": "a"}, drop_columns=["a"])
    table.upsert(rows([3], a=3) + rows([4], b=4))

    assert stored(path) == {1: {"a": 1}, 2: {"a": None}, 3: {"a": 3}, 4: {"a": 4}}
    assert "'a' passes to another column" in result.notices[0]


def test_a_key_may_swap_its_name_with_another_column(create, path):
    table = create(key="a")
    table.upsert([{"a": 1, "b": 2}, {"a": 2, "b": 1}])

    table.alter(rename_columns=SWAP)

    assert counts(table.upsert([{"b": 1, "a": 7}])) == {"updated": 1}
    assert stored(path, "b") == {1: {"a": 7}, 2: {"a": 1}}


def test_asking_twice_changes_nothing(create):
    table = create()
    table.upsert(rows([1], a=1, gone=1))
    first = table.alter(rename_columns={"a": "b"}, drop_columns=["gone"])

    again = table.alter(rename_columns={"a": "b"}, drop_columns=["gone"])

    assert (again.version, again.renamed, again.dropped) == (first.version, {}, ())


@pytest.mark.parametrize("names", [{"a": "c"}, SWAP], ids=["rename", "swap"])
@pytest.mark.parametrize("loser", ["write", "alter"])
def test_a_write_that_races_with_it_lands_in_the_columns_that_it_meant(
    create, path, monkeypatch, names, loser
):
    table = create()
    table.upsert(rows([1, 2], a=1, b=10))
    steps = {
        "write": lambda: Table.open(path).upsert(rows([2, 3], a=2, b=20)),
        "alter": lambda: Table.open(path).alter(rename_columns=names),
    }
    last = steps.pop(loser)
    before_next_commit(monkeypatch, *steps.values())

    last()

    a, b = (names.get(name, name) for name in "ab")
    assert stored(path) == {1: {a: 1, b: 10}, 2: {a: 2, b: 20}, 3: {a: 2, b: 20}}


def test_a_compaction_that_loses_to_a_swap_moves_no_value(create, path, monkeypatch):
    table = create()
    table.upsert(rows([0]))
    for key in range(1, 4):
        table.upsert(rows([key], a=1, b=10))
    before_next_commit(monkeypatch, lambda: Table.open(path).alter(rename_columns=SWAP))

    table.compact(full=True)

    assert stored(path) == {0: {"a": None, "b": None}} | {k: {"b": 1, "a": 10} for k in (1, 2, 3)}


def test_no_write_is_lost_while_columns_are_renamed_again_and_again(create, path):
    create().upsert(rows([0], a=0, gone=0))
    writer = threading.Thread(
        target=lambda: [Table.open(path).upsert(rows([n], a=n, gone=n)) for n in range(1, 25)]
    )
    writer.start()

    Table.open(path).alter(drop_columns=["gone"])
    for old, new in zip("abcd", "bcde", strict=True):
        Table.open(path).alter(rename_columns={old: new})
    writer.join()

    assert stored(path) == {n: {"e": n} for n in range(25)}


def test_a_rewrite_resumes_after_a_crash(path, monkeypatch):
    monkeypatch.setattr(rewriting, "STEP_SECONDS", -1)
    table, written = Table.create(path, key="id", options={"target_row_num": 10}), []
    table.upsert(rows(range(60), a=1, b=2))

    def write_file(_):
        written.append(None)
        if len(written) == 5:
            raise KeyboardInterrupt

    STAGING_ROWS.enable(write_file)
    with pytest.raises(KeyboardInterrupt):
        table.alter(rename_columns=SWAP)
    assert (len(all_copies(open_view(path))), table.get({"id": 1})["a"]) == (4, 1)
    table.delete(rows(range(5, 60, 10)))

    assert Table.open(path).alter(rename_columns=SWAP).files_rewritten == 6

    assert (len(written), all_copies(open_view(path))) == (4 + 1 + 2, [])
    assert stored(path) == {key: {"b": 1, "a": 2} for key in range(60) if key % 10 != 5}


@pytest.mark.parametrize(
    ("sql", "names", "expected"),
    [
        ("CAST(date AS DATE) > DATE '2020-01-01'", {"date": "day"}, "CAST(day AS DATE) > DATE"),
        ("EXTRACT(year FROM at) + year", {"year": "n"}, "EXTRACT(year FROM at) + n"),
        ("lower(lower) = 'lower'", {"lower": "a b"}, "lower(\"a b\") = 'lower'"),
        ('a - "b"', SWAP, "b - a"),
        ("s.city", {"s.city": "t.city"}, "t.city"),
        ("a + 1", {"a": "null"}, '"null" + 1'),
    ],
)
def test_only_the_columns_in_an_expression_are_renamed(sql, names, expected):
    assert with_names(sql, lambda name: names.get(name, name)).startswith(expected)


def test_shaping_follows_its_columns(create, path, monkeypatch):
    monkeypatch.setenv("HEADRACE_HASH_KEY", "a key for this test alone")
    derive = {"day": "CAST(at AS DATE)", "city": "home.city", "mail": "lower(mail)"}
    table = create(rename={"Cust No": "id"}, derive=derive, where="n > 0", hash="mail")
    old = {"at": "2026-03-01T10:00:00Z", "n": 1, "mail": "A@x", "home": {"city": "Ulm"}}
    table.upsert([{"Cust No": key} | old for key in (1, 2)])
    new = {"id": "no", "at": "when", "n": "count", "mail": "email", "home": "h", "day": "d"}

    table.alter(rename_columns=new)
    table.upsert([{"Cust No": 3} | old, {"no": 4} | {new[name]: v for name, v in old.items()}])
    table.upsert([{"id": 2} | old | {"n": 0}])

    found = stored(path, "no")
    assert list(found.values()) == [found[1]] * 3
    assert (found[4]["d"], found[4]["city"]) == (dt.date(2026, 3, 1), "Ulm")
    assert not any(b"a@x" in file.read_bytes().lower() for file in path.rglob("*.parquet"))


def test_a_marker_deletes_under_its_old_name_and_its_new(create, path, tmp_path):
    table = create(options={"delete_when": "op=D"})
    table.upsert(rows([1, 2, 3], op="I"))
    table.alter(rename_columns={"op": "kind"})
    (old := tmp_path / "old.csv").write_text("id,op\n1,D\n")
    (new := tmp_path / "new.csv").write_text("id,kind\n2,D\n")

    table.load([old, new])

    assert stored(path) == {3: {"kind": "I"}}


def test_debeziums_events_may_keep_the_old_names(create, path, tmp_path):
    def load(*events):
        source = {"db": "shop", "table": "t"}
        records = [
            {"op": op, "before" if op == "d" else "after": row, "source": source | {"lsn": lsn}}
            for op, lsn, row in events
        ]
        assert not table.load([drop(tmp_path, "events.jsonl", records)]).rejected

    table = create(sequence="source.lsn", options={"format": "debezium"})
    load(*(("c", 5, {"id": n, "a": 1, "gone": 1}) for n in (1, 2, 3)))
    table.alter(rename_columns={"id": "no", "a": "b", "source.lsn": "lsn"}, drop_columns=["gone"])

    load(("u", 4, {"id": 1, "a": 2}), ("u", 6, {"id": 2, "a": 2, "gone": 2}), ("d", 6, {"id": 3}))
    load(("c", 7, {"no": 4, "b": 4}))

    assert stored(path, "no") == {
        1: {"b": 1, "lsn": 5},
        2: {"b": 2, "lsn": 6},
        4: {"b": 4, "lsn": 7},
    }


def test_merge_rules_follow_their_columns_and_go_with_them(create, path):
    groups = {"g_at": ["x", "y"]}
    table = create(aggregate={"n": "sum", "top": "max"}, sequence_groups=groups)
    table.upsert(rows([1], n=1, top=1, g_at=5, x="new", y="new"))

    table.alter(rename_columns={"n": "total", "g_at": "at", "x": "z"}, drop_columns=["top", "y"])
    table.upsert(rows([1], n=2, top=9) + rows([1], total=4, at=4, z="stale"))

    assert stored(path) == {1: {"total": 7, "at": 5, "z": "new"}}


def test_a_history_keeps_its_absorbed_records_when_an_ignored_column_goes(create):
    table = create(sequence="at", scd2=True, scd2_ignore=["first", "second"])
    for at in (1, 3, 5):
        table.upsert(rows([1], at=at, v="same", first=f"f{at}", second=f"s{at}"))

    table.alter(rename_columns={"second": "seen", "at": "seq"}, drop_columns=["first"])
    table.upsert(rows([1], seq=4, v="other", seen="s4"))

    found = table.to_arrow().sort_by("__START_AT").to_pydict()
    assert (found["__START_AT"], found["seen"]) == ([1, 4, 5], ["s3", "s4", "s5"])
    assert table.verify().problems == ()


def test_waiting_rejects_are_replayed_into_their_own_columns(create, path):
    table = create(schema=pa.schema({"id": pa.int64(), "a": pa.int64(), "gone": pa.int64()}))
    table.upsert(rows([1], a=1, b="b"))
    table.upsert(rows([2, 3], a=1.5, b="b", gone="no number"), on_bad_rows="reject")

    table.alter(rename_columns=SWAP | {"id": "no"}, drop_columns=["gone"])
    table.upsert([{"no": 3, "a": "later", "b": 3}])
    table.alter(types={"b": "double"})
    table.replay_rejects()

    assert stored(path, "no") == {
        1: {"b": 1.0, "a": "b"},
        2: {"b": 1.5, "a": "b"},
        3: {"b": 3.0, "a": "later"},
    }


def test_a_reject_whose_expression_failed_is_finished_under_the_new_names(create, path):
    table = create(derive={"each": "total / n"})
    table.upsert(rows([1], total=4, n=2) + rows([2], total=4, n=0), on_bad_rows="reject")

    table.alter(rename_columns={"each": "unit", "n": "count"})
    table.alter(derive={"unit": "total / (count + 1)"})
    table.replay_rejects()

    assert stored(path)[2] == {"total": 4, "count": 0, "unit": 4.0}


@pytest.mark.parametrize("shaping", [{}, {"drop": "ssn", "derive": {"d": "a + 1"}}])
def test_a_write_that_is_repeated_across_it_is_known(create, shaping):
    table, batch = create(**shaping), rows([1], a=1, gone=1, ssn=1)
    table.upsert(batch, idempotency_key="k")

    table.alter(rename_columns={"a": "b"}, drop_columns=["gone"])

    assert table.upsert(batch, idempotency_key="k").repeated


def test_an_export_with_the_old_names_changes_only_what_differs(create, path):
    table = create()
    table.upsert(rows([1, 2, 3], a=1, gone=1))
    table.alter(rename_columns={"id": "no", "a": "b"}, drop_columns=["gone"])

    result = table.sync(rows([1], a=1, gone=2) + rows([2], a=2, gone=2))

    assert (counts(result), result.unchanged) == ({"updated": 1, "deleted": 1}, 1)
    assert stored(path, "no") == {1: {"b": 1}, 2: {"b": 2}}


def test_an_old_versions_columns_are_traced_to_todays(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1], a=1, b=2, c=3, d=4))
    table.alter(rename_columns=SWAP, drop_columns=["c"])
    table.alter(types={"c": "long"})
    view = open_view(path)
    assert todays_names(view, 0, view.log.snapshot_at(0).schema) == {"id": "id", "d": "d"} | SWAP

    table.alter(options={"column_mapping": True}, rename_columns={"d": "c"}, drop_columns=["c"])

    view = open_view(path)
    traced = [todays_names(view, n, view.log.snapshot_at(n).schema) for n in (0, 2, 3)]
    assert traced[0] == {"id": "id", "d": "c"} | SWAP
    assert traced[1] == traced[2] == {"id": "id", "a": "a", "b": "b", "d": "c"}


def test_the_feed_shows_only_the_writes_around_it(create, path):
    table = create(key="a")
    table.upsert([{"a": 1, "b": 5, "gone": 0}, {"a": 2, "b": 5, "gone": 0}])
    table.upsert([{"a": 1, "b": 6, "gone": 0}])
    table.alter(rename_columns=SWAP, drop_columns=["gone"])
    table.upsert([{"b": 2, "a": 7}])

    with headrace.subscribe(path, since=1) as batches:
        events = [row for batch in batches for row in batch.rows.to_pylist()]

    assert [(event["_change_type"], event["a"], event["b"]) for event in events] == [
        ("update_preimage", 1, 5),
        ("update_postimage", 1, 6),
        ("update_preimage", 5, 2),
        ("update_postimage", 7, 2),
    ]


def test_a_program_that_declares_the_table_as_it_was_still_opens_it(create, path):
    def declared(**changes):
        schema = pa.schema({"id": pa.int64(), "a": pa.int64(), "b": pa.string(), "x": pa.int8()})
        keywords = {"schema": schema, "where": "a > 0", "aggregate": {"x": "sum"}} | changes
        return create(exist_ok=True, **keywords)

    declared().alter(
        rename_columns=SWAP | {"id": "no"}, drop_columns=["x"], options={"column_mapping": True}
    )

    assert declared().schema.names == ["no", "b", "a"]
    with pytest.raises(headrace.TableExists, match="where='b > 0'"):
        declared(where="a > 1")


def test_another_programs_renames_and_drops_are_followed(path):
    table = Table.create(path, key="id", partition_by="p", options={"column_mapping": True})
    table.upsert(rows([1, 2], p="x", a=1, gone=1))
    table.upsert(rows([3], p="x", a="text"), on_bad_rows="reject")

    change_columns(path, id="no", p="part", a="b", gone=None)
    table.upsert(rows([1], p="y", a=2, gone=2))
    change_columns(path, b="c")
    Table.open(path).upsert([{"no": 2, "part": "y", "b": 3}])
    table.alter(types={"c": "string"})
    table.replay_rejects()

    assert {key: row["c"] for key, row in stored(path, "no").items()} == {1: "2", 2: "3", 3: "text"}
    assert table.schema.names == ["no", "part", "c"]


def test_another_programs_swap_is_followed_unless_rejects_use_the_names(path):
    table = Table.create(path, key="a", options={"column_mapping": True})
    table.upsert([{"a": 1, "b": 2}, {"a": 2, "b": 1}])

    change_columns(path, **SWAP)
    table.upsert([{"b": 1, "a": 7}, {"b": 3, "a": "text"}], on_bad_rows="reject")

    assert stored(path, "b") == {1: {"a": 7}, 2: {"a": 1}}
    change_columns(path, **SWAP)
    with pytest.raises(headrace.UnsupportedTable, match="whose rejects still use it"):
        table.upsert([{"a": 1, "b": 1}])


def test_writes_stop_if_another_program_puts_a_column_in_the_keys_place(path):
    table = Table.create(path, key="id", options={"column_mapping": True})
    table.upsert(rows([1, 2], a=1))

    change_columns(path, id=None, a="id")

    with pytest.raises(headrace.UnsupportedTable, match="dropped or retyped 'id'"):
        table.upsert(rows([1]))


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("--drop-column id", "is in the key, so it cannot be dropped"),
        ("--drop-column at", "is in the sequence"),
        ("--drop-column p", "is a partition column"),
        ("--drop-column amount", "read by an expression; .* add --drop ssn,amount"),
        ("--drop-column twice", "made by an expression"),
        ("--drop-column g_at", "the sequence of g; drop those with it"),
        ("--drop-column g", "sequence group of 'g_at' empty"),
        ("--drop-column amout", "did you mean 'amount'"),
        ("--drop-column s.x", "only whole columns"),
        ("--drop-column s --type s=string", "both given a type and dropped"),
        ("--drop-column s --rename-column s=t", "both renamed and dropped"),
        ("--rename-column s=AMOUNT", "two columns called 'AMOUNT'"),
        ("--rename-column s=t --rename-column g=t", "two columns called 't'"),
        ("--rename-column s=ssn", "shaping has a step for 'ssn'"),
        ("--rename-column s=No", "renames its input's 'No' to 'id'"),
        ("--rename-column s=t --type t=string", "call the column 's' in those"),
        ("--rename-column s=_metadata", "reserved by Spark"),
        ("--rename-column s=_file", "stands for the file's path"),
        ("--rename-column s=", "Give the column 's' a new name"),
        ("--rename-column s", "not of the form OLD=NEW"),
    ],
)
def test_a_mistake_is_refused_with_its_fix_before_anything_changes(cli, path, flags, fix):
    rules = {"derive": {"twice": "amount * 2"}, "drop": "ssn", "rename": {"No": "id"}}
    table = Table.create(
        path, key="id", sequence="at", partition_by="p", sequence_groups={"g_at": "g"}, **rules
    )
    table.upsert(rows([1], at=1, p="x", amount=1, g_at=1, g=1, s={"x": 1}))

    error = cli.error("alter", path, "--set", "max_fetchers=3", *flags.split(), status=2)

    assert re.search(fix, error), error
    assert table.version == 0


def test_the_command_says_what_it_would_do_and_then_what_it_did(cli, path):
    Table.create(path, key="id").upsert(rows([1], a=1, gone=1))
    flags = "alter", path, "--rename-column", "a=b", "--drop-column", "gone"

    foreseen = cli(*flags, "--dry-run", "--type", "a=double", "--where", "id > 0").stdout
    assert Table.open(path).version == 0
    done = json.loads(cli(*flags, "--json").stdout)

    assert (
        "Would rename a to b.\nWould drop gone, with its values.\nWould rewrite 1 file" in foreseen
    )
    assert (done["renamed"], done["dropped"], done["files_rewritten"]) == ({"a": "b"}, ["gone"], 1)
    assert cli(*flags).stdout == "The table has those columns already.\n"


@pytest.mark.parametrize("kind", ["files", "stream"])
def test_a_long_write_that_a_swap_interrupts_keeps_its_meaning(create, path, monkeypatch, kind):
    table = create()
    table.upsert(rows([0], a=1, b=10))
    records = rows(range(1, 100), a=1, b=10)
    monkeypatch.setattr("headrace.inputs.streams.CHUNK_ROWS", 20)
    monkeypatch.setattr("headrace.sources.loading.IngestPolicy", lambda **_: ONE_PIECE_A_COMMIT)
    before_next_commit(monkeypatch, lambda: Table.open(path).alter(rename_columns=SWAP))

    if kind == "files":
        table.load([drop(path.parent, f"{n}.jsonl", records[n::3]) for n in range(3)])
    else:
        table.upsert(pa.Table.from_pylist(records).to_reader(7))

    assert stored(path) == {key: {"b": 1, "a": 10} for key in range(100)}


@pytest.mark.parametrize("keyword", ["end", "not", "order", "all", "true"])
def test_an_expression_keeps_its_meaning_when_its_column_takes_a_keywords_name(path, keyword):
    table = Table.create(path, key="id", where="x - 1 < 5")
    table.upsert([{"id": 1, "x": 1}])

    table.alter(rename_columns={"x": keyword})

    done = table.upsert([{"id": 1, keyword: 4}, {"id": 2, keyword: 9}])
    assert (done.updated, done.filtered) == (1, 1)
