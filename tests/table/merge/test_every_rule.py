"""Every kind of table against its model, at every version, as another program reads it."""

import os
import shutil
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import headrace
from headrace import Table
from headrace.inputs.batch import Operation
from headrace.inputs.rows import batch_from_rows
from headrace.table.index import index_run, shard_index
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.write import Write
from support.readers import read_deltalake
from support.rule_models import CombiningModel, HistoryModel
from support.tables import counts, open_view

COLUMNS = {"id": pa.int64(), "day": pa.int64(), "step": pa.string(), "p": pa.string()}
COLUMNS |= {"n": pa.int8(), "x": pa.float64(), "a": pa.int64(), "b": pa.int64()}
SCHEMA = pa.schema(COLUMNS)
KINDS = {
    "plain": {},
    "sums": {"aggregate": {"n": "sum", "x": "sum", "a": "min", "b": "last_non_null"}},
    "other aggregates": {"aggregate": {"p": "max", "x": "min", "a": "first", "n": "sum"}},
    "groups": {"sequence_groups": {"a": ["p", "n"], "b": ["x", "day", "step"]}},
    "groups and sums": {"sequence_groups": {"a": ["p"]}, "aggregate": {"n": "sum"}},
    "history": {"scd2": True, "scd2_ignore": ["n", "x", "a", "b"]},
    "history of more": {"scd2": True, "scd2_ignore": ["x"]},
}
OPERATIONS = st.sampled_from(["upsert", "upsert", "patch", "delete"])
RECORDS = st.lists(
    st.fixed_dictionaries(
        {"id": st.integers(0, 4), "day": st.integers(0, 6), "step": st.sampled_from(["a", "b"])},
        optional={
            "p": st.sampled_from(["x", "y/z", None]),
            "n": st.sampled_from([None, 1, -70, 60, 100]),
            "x": st.sampled_from([None, 0.1, 1e16, -1e16]),
            "a": st.none() | st.integers(0, 3),
            "b": st.none() | st.integers(0, 3),
        },
    ),
    min_size=1,
    max_size=10,
)


def comparable(rows, is_timed):
    """Without a sequence the times are the commits', so only their order is compared."""
    rows = rows.to_pylist() if isinstance(rows, pa.Table) else [dict(row) for row in rows]
    if is_timed:
        rows.sort(key=lambda row: (row["id"], row["__START_AT"]))
        assert all(row["__END_AT"] is None or row["__START_AT"] < row["__END_AT"] for row in rows)
        for row, later in pairwise([*rows, {"id": None}]):
            end, start = row["__END_AT"], later["id"] == row["id"] and later["__START_AT"]
            assert not start or end <= start
            row |= {"__START_AT": None, "__END_AT": end and ("next" if end == start else "deleted")}
        return rows
    return Counter(repr([row[name] for name in sorted(row)]) for row in rows)


class TableAgainstModel(RuleBasedStateMachine):
    kind = None

    @initialize(
        sequence=st.sampled_from([(), ("day",), ("day",), ("day", "step")]),
        partition_by=st.sampled_from([(), (), ("p",)]),
        shards=st.sampled_from([1, 3]),
        deletion_vectors=st.sampled_from([True, True, False]),
    )
    def create(self, sequence, **definition):
        rules, self.path = KINDS[self.kind], Path(tempfile.mkdtemp())
        sequence = () if self.kind == "groups" else sequence
        options = {"target_row_num": 3, "compact_min_files": 3, "checkpoint_interval": 4}
        first = Table.create(
            self.path,
            "id",
            sequence=sequence,
            schema=SCHEMA,
            options=options,
            **definition,
            **rules,
        )
        self.handles, self.shards = [first, Table.open(self.path)], definition["shards"]
        if "scd2" in rules:
            self.model = HistoryModel(SCHEMA.names, sequence, rules["scd2_ignore"])
        else:
            self.model = CombiningModel(SCHEMA.names, sequence, **rules, most=127)
        self.is_timed = "scd2" in rules and not sequence
        self.history, self.sent = {0: self.expected()}, []

    @rule(handle=st.integers(0, 1), operation=OPERATIONS, batch=RECORDS)
    def write(self, handle, operation, batch):
        result = getattr(self.handles[handle], operation)(batch, on_bad_rows="reject")
        assert counts(result) == self.model.apply(operation, batch)
        assert self.history.setdefault(result.version, self.expected()) == self.expected()
        self.sent.append((operation, batch))

    @rule(back=st.integers(1, 3))
    def deliver_again(self, back):
        for operation, batch in self.sent[-back:][:1]:
            self.write(0, operation, batch)

    @rule(writes=st.lists(st.tuples(OPERATIONS, RECORDS), min_size=1, max_size=3))
    def write_as_groups_do(self, writes):
        """Several pushes share a commit, and each group commits its own shards."""
        batches = [batch_from_rows(rows, Operation(op), lambda: SCHEMA) for op, rows in writes]
        expected, found = Counter(), Counter()
        for operation, rows in writes:
            expected.update(self.model.apply(operation, rows))
        before = self.handles[0].version
        for shard in range(self.shards):
            write = Write(batches=batches, stripes=frozenset([shard]))
            found.update(counts(StandaloneWriter(open_view(self.path)).write(write)))
        assert found == expected
        self.note_commits(before)

    @precondition(lambda self: "aggregate" not in KINDS[self.kind])
    @rule(handle=st.integers(0, 1), batch=RECORDS, repeated=st.integers(0, 4))
    def sync(self, handle, batch, repeated):
        """The export has some new records, and some of the rows as they are."""
        rows, sequence = list(self.model.rows.values()), self.model.sequence
        export = [{name: row[name] for name in COLUMNS} for row in rows[:repeated]] + batch
        highest = max(export, key=lambda record: [record[name] for name in sequence])
        limit = {name: highest[name] for name in sequence}
        missing = [
            {"id": row["id"]} | limit
            for row in rows
            if all(row["id"] != record["id"] for record in export)
            and [row[name] for name in sequence] <= [*limit.values()]
        ]
        self.model.apply("upsert", export)
        self.model.apply("delete", missing)
        before = self.handles[0].version
        assert self.handles[handle].sync(export).deleted == len(missing)
        self.note_commits(before)

    @precondition(lambda self: self.is_timed or "scd2" not in KINDS[self.kind])
    @rule(handle=st.integers(0, 1))
    def truncate(self, handle):
        before = self.handles[0].version
        assert self.handles[handle].truncate().deleted == len(self.model.rows)
        self.model.truncate()
        self.note_commits(before)

    @rule(handle=st.integers(0, 1), lose_index=st.booleans())
    def reopen(self, handle, lose_index):
        if lose_index:
            shutil.rmtree(os.environ["HEADRACE_CACHE_DIR"], ignore_errors=True)
        self.handles[handle] = Table.open(self.path)

    @rule(handle=st.integers(0, 1), key=st.integers(0, 4))
    def get(self, handle, key):
        found, expected = self.handles[handle].get({"id": key}), self.model.rows.get(key)
        assert comparable(filter(None, [found]), self.is_timed) == comparable(
            filter(None, [expected]), self.is_timed
        )

    @rule(handle=st.integers(0, 1), job=st.sampled_from(["compact", "refresh_buckets"]))
    def maintain(self, handle, job):
        getattr(self.handles[handle], job)()

    def note_commits(self, before):
        """Only the last of the versions since has all of the write."""
        self.history |= dict.fromkeys(range(before + 1, self.handles[0].version))
        self.history[self.handles[0].version] = self.expected()

    def expected(self):
        rows = getattr(self.model, "versions", self.model.rows.values())
        return comparable(rows, self.is_timed)

    def teardown(self):
        if not hasattr(self, "history"):
            return
        table, expected = self.handles[0], None
        for version in range(table.version + 1):
            if (expected := self.history.get(version, expected)) is not None:
                assert comparable(read_deltalake(self.path, version), self.is_timed) == expected
        assert comparable(self.rows_from_the_feed(), self.is_timed) == self.expected()
        assert table.verify().problems == ()
        assert all(bucket.rows <= 3 for bucket in table.buckets())
        shutil.rmtree(self.path)

    def rows_from_the_feed(self):
        rows = {}
        with headrace.subscribe(self.path, since=0, follow=False) as batches:
            for batch in batches:
                for row in batch.rows.to_pylist():
                    change, name = row.pop("_change_type"), repr((row["id"], row.get("__START_AT")))
                    if change in ("delete", "update_preimage"):
                        assert rows.pop(name) == row
                    else:
                        assert rows.setdefault(name, row) is row
                batch.ack()
        return rows.values()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_version_equals_a_model_that_took_the_records_singly(kind, monkeypatch):
    if kind == "history of more":
        monkeypatch.setattr(shard_index, "UNSTORED_ENTRIES_MAX", 0)
        monkeypatch.setattr(index_run, "STEP_ENTRIES", 3)
    machine = type("Machine", (TableAgainstModel,), {"kind": kind})
    examples = int(os.environ.get("MODEL_EXAMPLES", 12))
    run_state_machine_as_test(
        machine,
        settings=settings(max_examples=examples, phases=[Phase.generate], stateful_step_count=15),
    )
