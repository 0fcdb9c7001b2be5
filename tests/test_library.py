"""The library does what the commands do, and says so in types and docstrings."""

import datetime as dt
import inspect
import json
import pickle
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
from headrace import InvalidInput, InvalidUsage, Table, TableExists
from headrace.storage.storage import Storage
from headrace.table.core.definition import Definition
from headrace.table.index import key_index
from support.files import drop
from support.landing import AT_ONCE, Landing
from support.tables import counts, rows

SCHEMA = pa.schema({"id": pa.int64(), "v": pa.string()})


def by_id(table):
    return table.to_arrow().sort_by("id").to_pylist()


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_load_does_what_the_command_does(cli, tmp_path):
    first = drop(tmp_path, "a.csv", "id,n,v\n1,1,a\n2,1,a\n,1,no key\n")
    second = drop(tmp_path, "b.jsonl", [{"id": 2, "n": 2}, {"id": 1, "n": 0}])
    table = Table.create(tmp_path / "ours", key="id", sequence="n")

    result = table.load([first, str(second)])
    printed = cli.json("upsert", "theirs", first, second, "--key=id", "--sequence=n", status=3)

    assert counts(result) == {"inserted": 2, "updated": 1, "stale": 1, "rejected": 1}
    assert counts(result).items() | {("version", result.version)} <= printed.items()
    assert result.nulled_columns == ("v",)
    assert [(reject.origin, reject.line) for reject in result.rejects] == [(str(first), 4)]
    assert by_id(table) == by_id(Table.open(tmp_path / "theirs"))


def test_a_load_takes_one_path_or_none_and_returns_only_the_first_rejects(tmp_path, path):
    table = Table.create(path, key="id")
    good = "".join(f"{n},a\n" for n in range(500))
    file = drop(tmp_path, "rows.txt", "id,v\n" + good + ",b\n" * 150)

    assert table.load([]) == headrace.WriteResult(version=None)
    result = table.load(file, format="csv")

    assert (result.inserted, result.rejected, len(result.rejects)) == (500, 150, 100)
    assert len(table.rejects()) == 150
    assert table.upsert(rows([0], v="c")).updated == 1


@pytest.mark.parametrize(
    ("paths", "keywords", "error", "words"),
    [
        ("a.csv", {"mode": "merge"}, InvalidUsage, "mode must be one of upsert"),
        ("a.csv", {"format": "xml"}, InvalidUsage, "format must be one of"),
        (7, {}, InvalidUsage, "a str or a Path"),
        (b"a.csv", {}, InvalidUsage, "a str or a Path"),
        (["a.csv", None], {}, InvalidUsage, "a str or a Path"),
        (["a.csv", "missing.csv"], {}, InvalidInput, "There is no file missing.csv"),
        (["a.csv", "keyless.csv"], {}, InvalidInput, "keyless.csv"),
        (".", {}, InvalidInput, "is a folder"),
    ],
)
def test_a_wrong_load_writes_nothing(tmp_path, path, monkeypatch, paths, keywords, error, words):
    monkeypatch.chdir(tmp_path)
    drop(tmp_path, "a.csv", "id\n1\n")
    drop(tmp_path, "keyless.csv", "other\n1\n")
    table = Table.create(path, key="id")

    with pytest.raises(error, match=words):
        table.load(paths, **keywords)
    assert table.version is None


def test_exist_ok_opens_a_table_that_agrees_even_after_it_has_grown(path):
    schema = pa.schema({"id": pa.int32(), "n": pa.int64(), "tags": pa.list_(pa.large_string())})
    declared = {"sequence": "n", "shards": 2, "options": {"history_retention": "2d"}}
    first = Table.create(path, "id", schema=schema, exist_ok=True, **declared)
    first.upsert(rows([1], n=1, added="x"))

    again = Table.create(path, ["ID"], schema=schema, exist_ok=True, **declared)

    assert (again.version, again.get({"id": 1})["added"]) == (1, "x")
    assert Table.create(path, "id", sequence="n", shards=2, exist_ok=True).version == 1
    with pytest.raises(TableExists):
        Table.create(path, "id", schema=schema, **declared)


@pytest.mark.parametrize(
    ("changed", "difference"),
    [
        ({"key": ["id", "v"]}, "key=['id'], not ['id', 'v']"),
        ({"sequence": None}, "sequence=['n'], not None"),
        ({"partition_by": "v"}, "partition_by=None, not ['v']"),
        ({"shards": 2}, "shards=1, not 2"),
        ({"deletion_vectors": False}, "deletion_vectors=True, not False"),
        ({"schema": {"id": pa.string(), "n": pa.int64()}}, "column 'id' as long, not string"),
        ({"schema": {"id": pa.int64(), "n": pa.int64(), "w": pa.int8()}}, "no column 'w'"),
        ({"options": {"separator": ";"}}, "the option separator=None, not ';'"),
        ({"shards": 3, "sequence": "v"}, "sequence=['n'], not ['v']; shards=1, not 3"),
    ],
)
def test_exist_ok_says_what_differs_and_changes_nothing(path, changed, difference):
    declared = {"key": "id", "sequence": "n"}
    table = Table.create(path, **declared)
    table.upsert(rows([1], n=1, v="a"))

    with pytest.raises(TableExists) as raised:
        Table.create(path, **declared | changed, exist_ok=True)

    assert f"it has {difference}. " in str(raised.value)
    assert "--" not in str(raised.value).replace(str(path), "")
    assert "delete" not in str(raised.value).rpartition("new path.")[2]
    assert table.version == 0


def test_exist_ok_says_that_a_table_which_never_had_a_row_can_be_deleted(path):
    Table.create(path, "idd")

    with pytest.raises(TableExists, match=r"never had a row, so you can delete it\. Its rejects"):
        Table.create(path, "id", exist_ok=True)


def test_exist_ok_takes_neither_a_foreign_table_nor_a_folder_of_files(tmp_path):
    write_deltalake(tmp_path / "foreign", pa.table({"id": [1]}))
    drop(tmp_path, "files/a.csv", "id\n1\n")

    with pytest.raises(TableExists, match="adopt it"):
        Table.create(tmp_path / "foreign", "id", exist_ok=True)
    with pytest.raises(InvalidUsage, match="holds other files"):
        Table.create(tmp_path / "files", "id", exist_ok=True)


@pytest.mark.parametrize("rival_key", ["id", "v"])
def test_the_loser_of_a_race_to_create_is_judged_against_the_winner(path, monkeypatch, rival_key):
    create = Definition.create

    def after_a_rival(self, storage):
        monkeypatch.setattr(Definition, "create", create)
        Table.create(path, rival_key, schema=SCHEMA)
        create(self, storage)

    monkeypatch.setattr(Definition, "create", after_a_rival)

    if rival_key == "id":
        assert Table.create(path, "id", schema=SCHEMA, exist_ok=True).upsert(rows([1])).version == 1
    else:
        with pytest.raises(TableExists, match="key="):
            Table.create(path, "id", schema=SCHEMA, exist_ok=True)


def test_exist_ok_commits_the_columns_of_a_creator_that_died(path):
    Definition(key=["id"], types={"id": "long", "v": "string"}).create(Storage(path))

    assert Table.create(path, "id", schema=SCHEMA, exist_ok=True).schema == SCHEMA


def test_many_threads_create_one_table_at_once(tmp_path):
    def create_and_write(path, key):
        Table.create(path, "id", schema=SCHEMA, exist_ok=True).upsert(rows([key]))

    with ThreadPoolExecutor(6) as pool:
        for path in (tmp_path / str(attempt) for attempt in range(5)):
            list(pool.map(create_and_write, [path] * 6, range(6)))
            assert [row["id"] for row in by_id(Table.open(path))] == list(range(6))


def test_alter_does_what_the_command_does(cli, tmp_path):
    ours, theirs = (Table.create(tmp_path / name, "id") for name in ("ours", "theirs"))
    for table in (ours, theirs):
        table.upsert(rows([1], price=2))

    ours.alter(
        types={"price": pa.decimal128(10, 2), "note": "string"},
        options={"new_columns": "refuse", "history_retention": dt.timedelta(days=2)},
    )
    flags = ["--type=price=decimal(10,2)", "--type=note=string", "--set=new_columns=refuse"]
    cli("alter", "theirs", *flags, "--set=history_retention=2d")

    assert (ours.version, ours.schema) == (theirs.version, theirs.schema)
    assert by_id(ours) == [{"id": 1, "price": Decimal("2.00"), "note": None}]
    with pytest.raises(InvalidInput):
        ours.upsert(rows([2], unheard_of=1))


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({}, InvalidUsage, "Say what to change"),
        ({"types": ["v"]}, InvalidUsage, "types must be a dict"),
        ({"types": {1: "long"}}, InvalidUsage, "types must be a dict"),
        ({"types": {"v": int}}, InvalidUsage, "a name such as 'long'"),
        ({"types": {"v": "words"}}, InvalidUsage, "There is no type 'words'"),
        ({"types": {"w": pa.list_(pa.int64())}}, InvalidUsage, "There is no type"),
        ({"types": {"v": "long"}}, InvalidInput, "'v'"),
        ({"types": {"id": "string"}}, InvalidUsage, "a key column"),
        ({"options": "x=1"}, InvalidUsage, "options must be a dict"),
        ({"types": {"w": "long"}, "options": {"history_retention": 1}}, InvalidUsage, "an hour"),
    ],
)
def test_a_wrong_alter_changes_nothing(path, keywords, error, words):
    table = Table.create(path, "id")
    table.upsert(rows([1], v="a"))

    with pytest.raises(error, match=words):
        table.alter(**keywords)
    assert table.version == 0


def test_rejects_are_listed_as_the_command_lists_them_and_replayed_after_a_fix(cli, path):
    table = Table.create(path, "id", schema={"id": pa.int64(), "zip": pa.int64()})
    assert (table.rejects(), counts(table.replay_rejects())) == ([], {})
    table.upsert([*rows([1, 2], zip="N1"), *rows([None], zip=1)], on_bad_rows="reject")
    table.upsert(rows([2], zip=5))

    kept = table.rejects()

    assert [(reject.line, reject.is_overtaken) for reject in kept] == [
        (1, False),
        (2, True),
        (3, False),
    ]
    assert json_lines(cli("rejects", path, "--json")) == [
        asdict(reject) | {"time": reject.time.isoformat(timespec="seconds")} for reject in kept
    ]
    assert table.rejects(limit=1) == pickle.loads(pickle.dumps(kept[:1]))
    with pytest.raises(InvalidUsage, match="limit"):
        table.rejects(limit=-1)

    table.alter(types={"zip": "string"})
    result = table.replay_rejects()

    assert by_id(table) == [{"id": 1, "zip": "N1"}, {"id": 2, "zip": "5"}]
    assert (result.inserted, result.version) == (1, table.version)
    assert [reject.line for reject in result.rejects] == [r.line for r in table.rejects()]
    assert result.rejected == cli.json("rejects", path, "--replay", status=3)["rejected"]


def test_files_are_reported_as_the_command_reports_them_and_load_again(cli, landing, path):
    table = Table.create(path, "id", options=AT_ONCE)
    assert table.files() == []
    loaded = drop(landing, "sub/a.csv", "id,v\n1,a\n,no key\n", modified=1e9)
    drop(landing, "keyless.csv", "other\n1\n", modified=1e9 + 1)
    worker = Landing(landing, path)
    worker.run()
    drop(landing, "new.csv", "id\n4\n")

    files = table.files()

    assert [file.status for file in files] == ["loaded", "rejected", "waiting"]
    assert json_lines(cli("files", path, "--json")) == [
        asdict(file) | {"modified": file.modified.isoformat()} for file in files
    ]
    assert table.files(loaded) == table.files("sub") == files[:1]
    assert table.files("never.csv") == table.reload_files("never.csv") == []
    for wrong in ("", None):
        with pytest.raises(InvalidUsage):
            table.reload_files(wrong)

    table.upsert(rows([1], v="changed"))
    assert table.reload_files(loaded) == ["sub/a.csv"]
    worker.run()

    assert table.get({"id": 1})["v"] == "a"


def test_status_has_the_commands_figures(cli, path):
    table = Table.create(path, "id")
    assert (table.status().version, table.status().rows) == (None, 0)
    table.upsert(rows(range(5)))
    with headrace.subscribe(path, name="search") as batches:
        for batch in batches:
            batch.ack()
    table.delete(rows([0]))

    status, printed = table.status(), cli.json("status", path)

    assert (status.path, status.key, status.rows) == (printed["table"], ("id",), 4)
    for name in ("version", "rows", "files", "size"):
        assert getattr(status, name) == printed[name]
    assert [(each.name, each.lag_versions) for each in status.subscriptions] == [("search", 1)]


KEYS = st.tuples(st.integers(0, 12), st.sampled_from("ab"))


@settings(max_examples=25)
@given(
    writes=st.lists(st.tuples(st.booleans(), st.lists(KEYS, min_size=1, max_size=15)), max_size=5),
    asked=st.lists(KEYS, max_size=30),
    shards=st.sampled_from([1, 3]),
)
def test_get_many_agrees_with_a_dictionary(tmp_path_factory, writes, asked, shards):
    def records(keys, **fields):
        return [{"id": number, "site": site, **fields} for number, site in keys]

    schema = {"id": pa.int64(), "site": pa.string(), "part": pa.int64(), "n": pa.int64()}
    path = tmp_path_factory.mktemp("table")
    table = Table.create(path, ["id", "site"], partition_by="part", shards=shards, schema=schema)
    model = {}
    for n, (is_delete, keys) in enumerate(writes):
        written = records(keys, part=n % 2, n=n)
        (table.delete if is_delete else table.upsert)(written)
        model |= dict(zip(keys, [None] * len(keys) if is_delete else written, strict=True))

    found = table.get_many(records(asked))

    assert found.schema == table.schema
    assert found.to_pylist() == [model[key] for key in dict.fromkeys(asked) if model.get(key)]


@pytest.mark.parametrize(
    "shaped",
    [
        iter,
        pa.Table.from_pylist,
        pa.RecordBatch.from_pylist,
        pd.DataFrame,
        pl.DataFrame,
        pl.LazyFrame,
        lambda keys: duckdb.connect().from_arrow(pa.Table.from_pylist(keys)),
        lambda keys: [{"ID": str(key["id"])} for key in keys],
        lambda keys: [key | {"_change_type": "update_preimage", "v": [1]} for key in keys],
    ],
)
def test_get_many_takes_keys_in_every_shape_that_a_write_takes(path, shaped):
    table = Table.create(path, "id")
    table.upsert([{"id": n, "v": str(n)} for n in range(5)])

    found = table.get_many(shaped(rows([3, 9, 1, 3])), columns="v")

    assert found.to_pydict() == {"v": ["3", "1"]}


def test_get_many_opens_each_file_once(path, monkeypatch):
    table = Table.create(path, "id", shards=2)
    for start in (0, 1000):
        table.upsert(rows(range(start, start + 1000)))
    opened, read_rows = Counter(), key_index.read_rows

    def counting(storage, file, *rest):
        opened[file.path] += 1
        return read_rows(storage, file, *rest)

    monkeypatch.setattr(key_index, "read_rows", counting)

    assert table.get_many(rows(range(2500, 0, -7)))["id"].to_pylist() == list(range(1996, 0, -7))
    assert list(opened.values()) == [1] * 4


@pytest.mark.parametrize(
    ("stored", "too_wide"),
    [
        (pa.array([1, 2], pa.int32()), 2**40),
        (pa.array([1, 2], pa.int64()), 2**70),
        (pa.array([Decimal("1.5"), Decimal("2.5")]), Decimal("1.55")),
    ],
)
def test_a_key_that_is_wider_than_its_column_is_missing_and_hides_no_other(path, stored, too_wide):
    table = Table.create(path, "id")
    table.upsert(pa.table({"id": stored}))
    first, second = stored.to_pylist()

    assert table.get({"id": too_wide}) is None
    assert len(table.get_many(rows([too_wide]))) == 0
    assert table.get_many(rows([second, too_wide, first]))["id"].to_pylist() == [second, first]
    assert table.version == 0


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ([1, 2], r"as in \[\{'id': \.\.\.\}\]"),
        ({"id": 1}, "as rows"),
        (None, "as rows"),
        ([{"other": 1}], "each key column"),
        ([{}], "each key column"),
        ([{"id": 1}, {"id": None}], "key 2 of those given"),
        ([{"id": 1}, {"id": "seven"}], "key 2 of those given"),
    ],
)
def test_get_many_refuses_what_is_not_a_key(path, keys, words):
    table = Table.create(path, "id")
    table.upsert(rows([1]))

    with pytest.raises(InvalidUsage, match=words):
        table.get_many(keys)


def test_a_table_without_columns_has_no_rows_to_get(path):
    table = Table.create(path, "id")

    assert len(table.get_many(rows([1]))) == len(table.get_many([])) == len(table.to_arrow()) == 0


def test_to_arrow_decodes_only_the_columns_asked_for(path, monkeypatch):
    table = Table.create(path, "id", partition_by="site")
    table.upsert(rows([1, 2], site="x", v="old"))
    table.upsert(rows([2], site="y", v="new", added=1))
    decoded, read = set(), pq.ParquetFile.read

    def noting(self, columns=None, *rest, **keywords):
        decoded.update(self.schema_arrow.names if columns is None else columns)
        return read(self, columns, *rest, **keywords)

    monkeypatch.setattr(pq.ParquetFile, "read", noting)

    assert table.to_arrow(columns=["V", "site"]).sort_by("v").to_pylist() == [
        {"v": "new", "site": "y"},
        {"v": "old", "site": "x"},
    ]
    assert decoded == {"v"}
    assert sorted(table.to_arrow(columns="site")["site"].to_pylist()) == ["x", "y"]
    assert table.to_arrow(columns="added")["added"].null_count == 1
    assert table.to_arrow(0, columns=["v"]).to_pydict() == {"v": ["old", "old"]}


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        (["amont"], "did you mean 'amount'"),
        (["zzz"], "it has id, amount"),
        ([], "at least one"),
        (["id", "ID"], "twice"),
        ([1], "a list of column names"),
    ],
)
def test_wrong_columns_are_refused(path, columns, words):
    table = Table.create(path, "id")
    table.upsert(rows([1], amount=1))

    with pytest.raises(InvalidUsage, match=words):
        table.to_arrow(columns=columns)
    with pytest.raises(InvalidUsage, match=words):
        table.get_many([], columns=columns)


def test_the_version_is_the_commands_and_importing_stays_light(cli):
    code = "import headrace, sys; print({'pyarrow', 'importlib.metadata'} & set(sys.modules))"

    assert cli("--version").stdout == f"headrace {headrace.__version__}\n"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_reprs_say_what_an_object_is_for_and_hold_no_secret(path):
    table = Table.create(path, "id", storage_options={"secret_access_key": "hunter2"})
    client = headrace.Client("redis://user:hunter2@127.0.0.1:1/3", 30)  # It never connects.

    assert repr(table) == f"<Table {str(path)!r} key=['id']>"
    assert repr(client) == "<Client of Redis at 127.0.0.1:1/3>"
    with headrace.subscribe(path, follow=True) as batches:
        assert repr(batches) == f"<Subscription to [{str(path)!r}]>"
    assert repr(batches).endswith(", closed>")


@pytest.mark.parametrize("name", ["Table", "Client", "Subscription", "ChangeBatch", "WriteResult"])
def test_a_public_class_and_its_methods_have_docstrings(name):
    value = getattr(headrace, name)
    members = vars(value) if inspect.isclass(value) else {}
    kinds = (classmethod, property, type(by_id))

    # A dataclass without one is given its signature.
    assert not (value.__doc__ or f"{name}(").startswith(f"{name}(")
    assert [
        member
        for member, each in members.items()
        if member[0] != "_" and isinstance(each, kinds) and not each.__doc__
    ] == []


def test_plausible_mistakes_say_what_to_do(path):
    with pytest.raises(headrace.InvalidUsage, match=r"Table\.open"):
        Table(str(path))
    with pytest.raises(headrace.InvalidUsage, match="True or False"):
        Table.create(path, key="id", deletion_vectors="false")
    with pytest.raises(headrace.InvalidUsage, match="upsert"):
        Table.create(path, key="id").load(pa.table({"id": [1]}))
    with pytest.raises(headrace.InvalidUsage, match="push_timeout must be a duration"):
        headrace.connect("unix:///nowhere", push_timeout="soon")


def test_a_table_without_columns_has_no_rows_whichever_are_asked_for(path):
    table = Table.create(path, key="id")

    assert len(table.get_many([{"id": 1}], columns="id")) == len(table.to_arrow(columns="id")) == 0
