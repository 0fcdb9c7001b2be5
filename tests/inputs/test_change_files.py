import io

import pyarrow as pa
import pyarrow.parquet as pq

from support.files import drop
from support.landing import load
from support.readers import values

KEPT = "__debezium_unavailable_value"


def event(op, lsn, before=None, after=None):
    return {"op": op, "before": before, "after": after, "source": {"lsn": lsn}}


def test_debezium_orders_by_the_envelope_and_rejects_what_it_cannot_apply(landing, path):
    events = [
        event("r", 5, after={"id": 1, "v": "a"}),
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
        (6, "It is a truncate, "),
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
