import json
import random

import pytest

from headrace import Table
from headrace.table.core.transaction import AFTER_COMMIT
from support.files import drop
from support.landing import AT_ONCE, Landing, load
from support.readers import values
from support.rig import Rig

OPTIONS = AT_ONCE | {"format": "debezium"}


def event(op, lsn, key=None, table="t", **row):
    source = {"connector": "postgresql", "db": "app", "schema": "public", "table": table}
    after = None if key is None else {"id": key, "v": lsn} | row
    return {"before": None, "after": after, "source": source | {"lsn": lsn}, "op": op}


def with_schema(payload, **columns):
    columns = {"id": "int64", "v": "int64"} | columns
    fields = [{"field": name, "type": kind} for name, kind in columns.items()]
    images = [{"field": name, "type": "struct", "fields": fields} for name in ("before", "after")]
    return {"schema": {"type": "struct", "fields": images}, "payload": payload}


def flat(payload):
    added = {"__op": payload["op"], "__table": payload["source"]["table"]}
    return (payload["after"] or {}) | added | {"__lsn": payload["source"]["lsn"]}


FORMS = {
    "lines": lambda events: events,
    "schemas": lambda events: list(map(with_schema, events)),
    "array": lambda events: json.dumps(events, indent=1),
    "flat": lambda events: list(map(flat, events)),
}
RELOAD = [event("c", 1, 1), event("c", 2, 2), event("t", 3), event("c", 4, 2), event("c", 5, 3)]


@pytest.fixture
def loading(landing, path):
    names = iter(range(100))

    def work(events, sequence="source.lsn", **options):
        files = {f"{next(names)}.json": events}
        return load(landing, path, files, sequence=sequence, format="debezium", **options)

    return work


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sequence", [None, "v", "position"])
def test_a_truncate_takes_the_rows_before_it_in_its_file(loading, path, form, sequence):
    position = "__lsn" if form == "flat" else "source.lsn"

    worker = loading(FORMS[form](RELOAD), position if sequence == "position" else sequence)

    assert (values(path), worker.rejects) == ({2: 4, 3: 5}, [])
    assert worker.totals == {"inserted": 4, "deleted": 2, "files_loaded": 1}
    assert [(file.status, file.rows) for file in Table.open(path).files()] == [("loaded", 5)]


@pytest.mark.parametrize("command", ["upsert", "run"])
def test_the_commands_apply_a_truncate(cli, path, landing, command):
    file = drop(landing, "a.jsonl", RELOAD)
    places = [path, file] if command == "upsert" else [landing, path, "--once"]

    summary = cli.json(command, *places, "--format", "debezium", "--key", "id")

    assert (summary["deleted"], summary["rejected"], values(path)) == (2, 0, {2: 4, 3: 5})


def test_a_column_named_op_and_a_last_line_without_an_end_are_no_obstacle(loading, path):
    events = [event("c", 1, 1), event("t", 2), event("c", 3, 2), event("t", 4)]
    events[2]["after"]["op"] = "t"

    worker = loading("not JSON\n" + "\r\n".join(map(json.dumps, events)))

    assert (values(path), worker.totals["deleted"]) == ({}, 2)
    assert [reject.line for reject in worker.rejects] == [1]


def test_what_comes_again_from_before_a_truncate_changes_nothing(loading, path):
    loading([*RELOAD, event("r", 9, 7)])

    worker = loading(RELOAD[:3])

    assert (values(path), worker.totals["stale"]) == ({2: 4, 3: 5, 7: 9}, 2)


def test_a_late_truncate_takes_only_older_rows(loading, path):
    loading([event("r", 0, 9), *RELOAD[:1], *RELOAD[3:]])

    loading([RELOAD[2], RELOAD[1], event("c", 2, 8), event("r", 1, 6)])

    assert values(path) == {2: 4, 3: 5}


def test_another_source_tables_truncate_is_filtered_under_the_option(loading, path):
    worker = loading([event("c", 1, 1), event("t", 2, table="other")], source_table="t")

    assert (values(path), worker.totals["filtered"], worker.rejects) == ({1: 1}, 1, [])


def without_source(payload):
    return payload | {"source": {"lsn": payload["source"]["lsn"]}}


@pytest.mark.parametrize(
    ("events", "keywords", "reason"),
    [
        ([event("t", 5, table="other")], {}, "from which this table has taken no row"),
        ([event("c", 2, 1, table="u"), event("t", 5)], {}, "fed by 'app.public.u' too"),
        ([event("t", 5)], {"source_table": "t,u"}, "fed by 'u' too"),
        ([without_source(event("t", 5))], {}, "does not name its source table"),
        ([event("t", None)], {}, "needs a value for the sequence 'source.lsn'"),
        ([event("t", 5) | {"ts_ms": 5}], {"sequence": "ts_ms"}, "keep the events' schemas"),
    ],
)
def test_a_truncate_that_may_not_be_this_tables_is_a_reject(
    loading, path, events, keywords, reason
):
    around = [event("c", 1, 1) | {"ts_ms": 1}, *events, event("c", 6, 2) | {"ts_ms": 6}]

    (reject,) = loading(around, **keywords).rejects

    assert reason in reject.reason
    assert (reject.line, json.loads(reject.record)) == (len(events) + 1, events[-1])
    assert sorted(values(path)) == [1, 2]
    assert [(f.rows, f.rejected) for f in Table.open(path).files()] == [(len(around) - 1, 1)]


def test_a_schema_shows_that_a_sequence_is_the_rows_own(loading, path):
    events = [event("c", 1, 1, ts_ms=50), event("t", 2), event("c", 3, 2, ts_ms=7)]

    loading([with_schema(e | {"ts_ms": 99}, ts_ms="int64") for e in events], "ts_ms")

    assert values(path) == {2: 3}


def test_a_restart_after_a_truncate_goes_on_from_the_next_line(loading, landing, path):
    def die(operation):
        if operation == "TRUNCATE":
            raise KeyboardInterrupt

    with AFTER_COMMIT.enabled(die), pytest.raises(KeyboardInterrupt):
        loading(RELOAD, None)
    Table.open(path).upsert([{"id": 9, "v": 9}])
    (worker := Landing(landing, path)).run()

    assert (values(path), worker.totals["inserted"]) == ({9: 9, 2: 4, 3: 5}, 4)


def test_a_group_that_lags_follows_the_first_groups_verdict(redis_server, path, landing):
    rig = Rig(redis_server, path, 2, [landing], options=OPTIONS)
    before = [event("c", n, n) for n in range(20)]
    drop(landing, "a.jsonl", [*before, event("t", 30), event("c", 31, 50, table="u")])
    drop(landing, "b.jsonl", [event("t", 40)])
    rig.groups[0].poll("t")

    for group in (1, 0, 1, 0):
        rig.groups[group].load("t")

    assert values(path) == {50: 31}
    assert [(r.origin, "fed by" in r.reason) for r in rig.rejects()] == [("b.jsonl", True)]


@pytest.mark.parametrize("seed", range(9))
def test_chunks_files_and_redelivery_do_not_change_the_rows(landing, path, seed):
    draw, events, stored = random.Random(seed), [event("c", 0, 0)], {0: 0}
    for lsn in range(1, 80):
        key, choice = draw.randrange(15), draw.random()
        if choice < 0.1:
            events.append(event("t", lsn))
            stored = {}
        elif choice < 0.3:
            events.append(event("d", lsn) | {"before": {"id": key}})
            stored.pop(key, None)
        else:
            events.append(event("u", lsn, key))
            stored[key] = lsn
    Table.create(path, "id", sequence="source.lsn", shards=3, options=OPTIONS)
    files = [events[start : start + 20] for start in range(0, 80, 20)]
    later = draw.sample(files + files, 8)
    for number, some in enumerate([events[:1], *later]):
        drop(landing, f"{number}.json", FORMS[draw.choice(["lines", "schemas", "array"])](some))

    (worker := Landing(landing, path, chunk_bytes=draw.choice([700, 2000, 1 << 20]))).run()

    assert (values(path), worker.rejects) == (stored, [])


def create(path, **keywords):
    return Table.create(path, "id", options=OPTIONS, **keywords)


def test_a_truncate_has_the_position_that_was_renamed(loading, path):
    create(path, sequence="lsn", rename={"source.lsn": "lsn"})
    loading(RELOAD)

    assert (loading(RELOAD[:3]).rejects, values(path)) == ([], {2: 4, 3: 5})


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"sequence": "at", "derive": {"at": '"source.lsn" * 2'}}, "a derived sequence"),
        ({"sequence": "v", "scd2": True}, "ends its rows at a sequence"),
    ],
)
def test_a_truncate_that_lacks_the_sequence_it_needs_is_a_reject(loading, path, keywords, reason):
    table = create(path, **keywords)

    (reject,) = loading(RELOAD).rejects

    assert (reason in reject.reason, table.get({"id": 1})["v"]) == (True, 1)


@pytest.mark.parametrize("sequence", [None, "source.lsn"])
def test_a_truncate_ends_the_rows_of_a_history(loading, path, sequence):
    table = create(path, sequence=sequence, scd2=True)

    worker = loading([event("r", 0, 9), *RELOAD])

    versions = sorted(table.to_arrow().to_pylist(), key=lambda row: row["v"])
    ends = [(row["id"], row["__END_AT"] is not None) for row in versions]
    assert ends == [(9, True), (1, True), (2, True), (2, False), (3, False)]
    assert (worker.totals["deleted"], worker.rejects) == (3, [])
    assert sequence is None or {row["__END_AT"] for row in versions} == {3, None}
