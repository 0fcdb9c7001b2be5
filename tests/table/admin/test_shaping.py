"""Declaring a table's shaping, changing it, and replaying the rows that it has rejected."""

import pytest

from headrace import InvalidUsage, Table, TableExists
from headrace.declaration import Declaration, DeclaredShaping
from headrace.table.admin import declare
from support.entrances import by_file, create
from support.files import drop
from support.shaping import HASH_KEY, all_counts, column, digest, everything_in, stored


@pytest.fixture(autouse=True)
def hash_key(monkeypatch):
    monkeypatch.setenv("HEADRACE_HASH_KEY", HASH_KEY)


@pytest.mark.parametrize(
    ("keywords", "why"),
    [
        ({"drop": "ID"}, "in the key, so it cannot be dropped"),
        ({"sequence": "n", "drop": "n"}, "in the sequence, so it cannot be dropped"),
        ({"partition_by": "p", "drop": "p"}, "a partition column, so it cannot be dropped"),
        ({"aggregate": {"n": "first"}, "drop": "n"}, "merged by a rule"),
        ({"sequence": "n", "hash": "n"}, "which a hash cannot be"),
        ({"aggregate": {"n": "sum"}, "hash": "n"}, "which a hash cannot be"),
        ({"hash": "a", "drop": "a"}, "both hashed and dropped"),
        ({"rename": {"a": "c", "b": "C"}}, "Both 'a' and 'b' are renamed"),
        ({"rename": {"a": "b", "b": "a"}}, "which is renamed too"),
        ({"rename": {"id": "no"}}, "call it 'no'"),
        ({"rename": {"SSN": "tax"}, "drop": "SSN"}, "call it 'tax'"),
        ({"rename": {"a": "b"}, "where": "a > 1"}, "call it 'b'"),
        ({"derive": {"a": "b + 1", "b": "1"}}, "derive that one first"),
        ({"derive": {"_file": "1"}}, "another name"),
        ({"derive": {"a": " "}}, "has nothing for 'a'"),
        ({"derive": ["a"]}, "must be a dict"),
        ({"where": True}, "must be SQL"),
    ],
)
def test_steps_that_make_no_sense_are_refused_with_the_reason(path, keywords, why):
    with pytest.raises(InvalidUsage, match=why):
        create(path, **keywords)


def test_a_table_that_hashes_needs_its_key_to_be_created(path, monkeypatch):
    monkeypatch.delenv("HEADRACE_HASH_KEY")

    with pytest.raises(InvalidUsage, match="HEADRACE_HASH_KEY is not set"):
        create(path, hash="a")


def test_exist_ok_compares_the_steps(path):
    create(path, derive={"z": "1", "a": "z"}, drop=["x", "y"])

    create(path, derive={"z": "1", "a": "z"}, drop=["Y", "x"], exist_ok=True)
    with pytest.raises(TableExists, match=r"drop=\['x', 'y'\], not None"):
        create(path, derive={"z": "1", "a": "z"}, exist_ok=True)


def test_alter_replaces_and_ends_steps_for_every_writers_later_input(path):
    table = create(path, where="n > 1", derive={"v": "n * 2"})
    table.upsert([{"id": 1, "n": 2}])

    Table.open(path).alter(where="", derive={"v": "n * 3"}, rename={"no": "id"}, hash="mail")
    table.upsert([{"no": 2, "n": 1, "mail": "a"}])

    assert column(path, "v") == {1: 4, 2: 3}
    assert column(path, "mail") == {1: None, 2: digest("a")}


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"derive": {}}, "how the key column 'id' is made"),
        ({"derive": {"code": "LOWER(no)", "id": "code"}}, "how the key column 'id' is made"),
        ({"hash": ["mail", "id"]}, "how the key column 'id' is made"),
        ({"hash": ["mail", "no"]}, "holds plain values of 'no'"),
        ({"hash": []}, "holds hashed values of 'mail'"),
        ({"hash": ["mail", "new"]}, "holds plain values of 'new'"),
        ({"types": {"mail": "long"}}, "stored as text"),
        ({"drop": "id"}, "cannot be dropped"),
    ],
)
def test_alter_keeps_keys_the_same_and_hashes_apart_from_plain_values(path, change, why):
    table = create(path, derive={"code": "UPPER(no)", "id": "code"}, hash="mail")
    table.upsert([{"no": "a", "mail": "b"}, {"no": None, "new": "c"}], on_bad_rows="reject")

    with pytest.raises(InvalidUsage, match=why):
        table.alter(**change)

    assert table.upsert([{"no": "a", "mail": "b"}]).updated == 1


def test_a_row_that_an_expression_rejected_is_replayed_by_the_new_one(path):
    derive = {"id": "no + 100", "n": "CAST(n AS BIGINT) * 2", "k": "k + 1", "file": "_file || n"}
    table = create(path, derive=derive, where="n < 50", hash="mail")
    lines = ["1,1,0,a", "2,2 kg,0,b", "3,99 kg,0,c", "4,4 kg,0,d", "4,5,0,e", "5,x,0,f"]
    by_file(path, "csv", "\n".join(["no,n,k,mail", *lines, ""]))
    assert all_counts(table.replay_rejects()) == {"stale": 1, "rejected": 3}

    table.alter(derive=derive | {"n": "CAST(REPLACE(n, ' kg', '') AS BIGINT) * 2"})
    result = table.replay_rejects()

    assert all_counts(result) == {"inserted": 1, "filtered": 1, "rejected": 1}
    row = {"id": 102, "no": 2, "n": 4, "k": 1, "file": "0.csv4", "mail": digest("b")}
    assert (stored(path)[102], set(stored(path))) == (row, {101, 102, 104})


def test_a_row_whose_key_could_not_be_derived_stays_rejected(path):
    table = create(path, shards=2, derive={"id": "CAST(id AS BIGINT) + 1"})

    table.upsert([{"id": "x"}, {"id": "1"}], on_bad_rows="reject")
    table.upsert([{"id": "2"}])

    (reject,) = table.replay_rejects().rejects
    assert ("as it has no key" in reject.reason, set(stored(path))) == (True, {2, 3})


def test_a_replay_makes_a_hashed_result_from_kept_inputs_and_takes_a_later_drop(path):
    table = create(path, derive={"h": "CAST(a AS BIGINT)"}, hash="h")
    table.upsert([{"id": 1, "a": "1"}, {"id": 2, "a": "x", "b": 1}], on_bad_rows="reject")

    table.alter(derive={"h": "UPPER(a)"}, drop="b")
    table.replay_rejects()

    assert stored(path)[2] == {"id": 2, "a": "x", "h": digest("X")}


def test_a_changed_file_of_settings_alters_the_table(path):
    create(path, where="n > 1", drop="x").upsert([{"id": 1, "n": 2}])
    flags = Declaration(key=["id"], shaping=DeclaredShaping(where="n > 5"))

    view, is_new = declare.open_or_define(str(path), flags, sets_any_option=True)
    assert declare.shaping_changes(view, flags) == ["change where from n > 1 to n > 5"]
    declare.save(view, flags, is_new=is_new)

    assert Table.open(path).upsert([{"id": 2, "n": 3}]).filtered == 1


def test_the_commands_refuse_other_flags_and_alter_changes_them(cli, path):
    (file := cli.folder / "a.csv").write_text("No,n\n1,1\n2,2\n")
    cli("upsert", path, file, "--key", "id", "--rename", "No=id", "--derive", "v=n + 1")

    refused = cli("upsert", path, file, "--where", "n > 1", status=2)
    altered = cli("alter", path, "--where", "n > 1", "--derive", "")
    loaded = cli("upsert", path, file, "--where", "n > 1")

    assert "has no --where; " in refused.stderr
    assert "headrace alter TABLE --where 'n > 1'" in refused.stderr
    assert altered.stdout == (
        "Changed derive from v=n + 1 to none, for later input.\n"
        "Changed where from none to n > 1, for later input.\n"
    )
    assert "1 updated, 1 deleted, 0 skipped as stale, 1 filtered" in loaded.stdout
    assert column(path, "v") == {2: None}


def test_the_commands_warn_of_what_a_repeated_flag_would_lose(cli, path):
    (file := cli.folder / "a.csv").write_text("id,a,op\n1,1,U\n")
    loaded = cli("upsert", path, file, "--key", "id", "--drop", "a,op", "--delete-when", "op=D")

    twice = cli("alter", path, "--where", "id > 1", "--where", "id < 9", status=2)
    altered = cli("alter", path, "--drop", "op")

    assert "--delete-when" not in loaded.stderr
    assert "join the conditions with AND" in twice.stderr
    assert "from a, op to op, which stores a in plain text" in altered.stdout


@pytest.mark.slow
def test_the_workers_of_several_groups_shape_files_with_the_key(cli, landing, path):
    lines = [f"{n},{n % 4},secret{n},secret" for n in range(40)]
    drop(landing, "1.csv", "\n".join(["No,n,mail,ssn", *lines, ",0,,", ""]))
    flags = ["--key", "id", "--rename", "No=id", "--derive", "v=6 / (n - 1)", "--where", "n > 0"]
    flags += ["--hash", "mail", "--drop", "ssn", "--shards", "4", "--groups", "2", "--once"]

    done = cli("run", landing, path, *flags, status=3)

    assert "20 inserted, 0 updated, 0 skipped as stale, 11 filtered, 10 rejected" in done.stdout
    assert column(path, "mail") == {n: digest(f"secret{n}") for n in range(40) if n % 4 > 1}
    assert b"secret" not in everything_in(path)
