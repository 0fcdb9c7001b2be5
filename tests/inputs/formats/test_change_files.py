import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.files import drop
from support.landing import load
from support.readers import values

KEPT = "__debezium_unavailable_value"


def event(op, lsn, before=None, after=None):
    return {"op": op, "before": before, "after": after, "source": {"lsn": lsn}}


def test_debezium_orders_by_the_envelope_and_rejects_what_it_cannot_apply(landing, path):
    events = [
        event("c", 5, after={"id": 1, "v": "a"}),
        event("u", 4, after={"id": 1, "v": "stale"}),
        event("u", 6, after={"id": 1, "v": KEPT}),
        event("c", 7, after={"id": 2, "v": "b"}),
        event("u", 8, before={"id": 2}, after={"id": 3, "v": "moved"}),
        event("t", 9),
        {"schema": None, "payload": None},
        event("d", 10),
        event("c", 7, after={"id": 2, "v": "late"}),
    ]

    worker = load(landing, path, {"a.jsonl": events}, sequence="source.lsn", format="debezium")

    assert (values(path), values(path, "source.lsn")) == ({1: "a", 3: "moved"}, {1: 6, 3: 8})
    assert [(reject.line, reject.reason[:18]) for reject in worker.rejects] == [
        (6, "It is a truncate t"),
        (8, "It has no 'before'"),
    ]


def test_a_placeholder_after_a_delete_revives_no_value(landing, path):
    load(landing, path, {"1.jsonl": [event("c", 1, after={"id": 1, "v": "a"})]}, format="debezium")
    events = [event("d", 2, before={"id": 1, "v": "a"}), event("c", 3, after={"id": 1, "v": KEPT})]

    load(landing, path, {"2.jsonl": events})

    assert values(path) == {1: None}


def test_dms_files_may_be_parquet_or_have_no_header(landing, path):
    sink = io.BytesIO()
    pq.write_table(pa.table({"Op": ["D", "U", "X"], "id": [1, 2, 3], "v": [None, 20, 30]}), sink)
    files = {
        "LOAD1.csv": "1,1\n2,2\n3,3\n",
        "2.parquet": sink.getvalue(),
        "3.csv": "I,4,4\nD,3,junk\n",
    }

    worker = load(landing, path, files, format="dms", csv_columns="id,v")

    assert values(path) == {2: 20, 4: 4}
    assert [(reject.origin, reject.line) for reject in worker.rejects] == [("2.parquet", 3)]


def test_plain_files_delete_by_a_condition_that_the_table_remembers(cli, tmp_path, path):
    first = drop(tmp_path, "1.csv", "id,v,gone\n1,a,false\n2,b,false\n2,,TRUE\n3,c,false\n")
    cli("upsert", path, first, "--key", "id", "--delete-when", "gone=true")

    summary = cli.json("upsert", path, drop(tmp_path, "2.jsonl", [{"id": 1, "gone": True}]))

    assert (summary["deleted"], values(path)) == (1, {3: "c"})


@pytest.mark.parametrize(
    ("value", "placeholder"),
    [
        ([1], list(KEPT.encode())),
        (["a"], ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]),
        ({"a": "b"}, {KEPT: KEPT}),
    ],
)
def test_each_kind_of_placeholder_keeps_the_stored_value(landing, path, value, placeholder):
    events = [
        event("c", 1, after={"id": 1, "v": value}),
        event("u", 2, after={"id": 1, "v": placeholder}),
    ]

    load(landing, path, {"a.jsonl": events}, format="debezium")

    assert values(path) == {1: value}


def test_a_large_value_follows_its_changed_key_or_is_reported_missing(landing, path):
    events = [
        event("u", 1, before={"id": 1, "v": "big"}, after={"id": 2, "v": KEPT}),
        event("c", 2, after={"id": 3, "v": KEPT}),
    ]

    worker = load(landing, path, {"a.jsonl": events}, format="debezium")

    assert values(path) == {2: "big", 3: None}
    assert [(r.line, "applied, but without v" in r.reason) for r in worker.rejects] == [(2, True)]


def test_a_delete_that_has_lost_its_sequence_is_rejected_and_not_taken_for_stale(landing, path):
    events = [
        event("c", 1, after={"id": 1, "n": 5, "v": "a"}),
        event("d", 2, before={"id": 1, "n": 0, "v": ""}),
    ]

    worker = load(landing, path, {"a.jsonl": events}, sequence="n", format="debezium")

    assert "--sequence source.lsn" in worker.rejects[0].reason


def test_a_dms_row_is_not_taken_for_a_header_and_null_is_null(landing, path):
    files = {"1.csv": "U,1,Ann,ID\n", "2.csv": 'I,2,Di,a;b;c;d;e\nI,3,Cy,NULL\nI,4,Bo,"NULL"\n'}
    files["3.csv"] = "op,id,name,v\nD,2,Di,\n"

    load(landing, path, files, format="dms", csv_columns="id,name,v")

    assert values(path) == {1: "ID", 3: None, 4: "NULL"}


def test_a_delete_marker_of_true_takes_any_spelling(landing, path):
    load(landing, path, {"a.csv": "id,v\n1,yes\n2,1\n3,T\n4,no\n"}, delete_when="v=true")

    assert list(values(path)) == [4]


def test_a_dms_source_may_have_a_column_named_op(landing, path):
    load(landing, path, {"a.csv": "Op,id,Op\nI,1,kept\nI,2,x\nD,2,x\n"}, format="dms")

    assert values(path, "Op") == {1: "kept"}


def test_a_file_that_has_its_delete_marker_twice_is_rejected(landing, path):
    files = {"a.csv": "id,gone,gone\n1,0,1\n", "b.csv": "id,gone\n2,0\n"}

    worker = load(landing, path, files, delete_when="gone=1")

    assert values(path, "gone") == {2: 0}
    assert ["has both a column 'gone'" in reject.reason for reject in worker.rejects] == [True]
