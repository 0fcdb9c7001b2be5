import os
import random
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from headrace import Table
from headrace.table.index import index_run, shard_index
from support.model import Model
from support.readers import READERS, by_key, read_deltalake
from support.tables import counts

SCHEMA = pa.schema(
    {"id": pa.int64(), "day": pa.int64(), "step": pa.string(), "p": pa.string(), "v": pa.int64()}
)
records = st.lists(
    st.fixed_dictionaries(
        {
            "id": st.integers(0, 14),
            "day": st.integers(0, 3),
            "step": st.sampled_from(["a", "ab", "b"]),
        },
        optional={"p": st.sampled_from(["x", "y/z", None]), "v": st.none() | st.integers(0, 999)},
    ),
    max_size=10,
)


handles, keys = st.integers(0, 1), st.integers(0, 14)


class TableAgainstModel(RuleBasedStateMachine):
    """The model keeps the columns' first names, and `names` says what the table calls them."""

    @initialize(
        sequence=st.sampled_from([(), ("day",), ("day", "step")]),
        partition_by=st.sampled_from([(), ("p",), ("p", "day")]),
        shards=st.sampled_from([1, 3]),
        deletion_vectors=st.sampled_from([True, True, False]),
        is_mapped=st.sampled_from([False, False, True]),
    )
    def create(self, is_mapped, **definition):
        self.path, self.is_mapped = Path(tempfile.mkdtemp()), is_mapped
        options = {"target_row_num": 3, "compact_min_files": 3, "checkpoint_interval": 4}
        options["column_mapping"] = is_mapped
        first = Table.create(self.path, key="id", schema=SCHEMA, options=options, **definition)
        self.handles = [first, Table.open(self.path)]
        self.model = Model(SCHEMA.names, definition["sequence"])
        self.names = {name: name for name in SCHEMA.names}
        self.history, self.oldest, self.erased_at = {}, 0, 0
        self.has_files_outside_buckets = False
        self.note(0)

    def note(self, version):
        now = self.model.remembered(), self.names
        assert self.history.setdefault(version, now)[0][0] == self.model.rows

    def named(self, record, names=None):
        return {(names or self.names)[name]: value for name, value in record.items()}

    @rule(
        handle=handles,
        operation=st.sampled_from(["upsert", "upsert", "patch", "delete"]),
        batch=records,
    )
    def write(self, handle, operation, batch):
        result = getattr(self.handles[handle], operation)(list(map(self.named, batch)))
        assert counts(result) == self.model.apply(operation, batch)
        self.note(result.version)

    @rule(handle=handles, lose_index=st.booleans())
    def reopen(self, handle, lose_index):
        if lose_index:
            shutil.rmtree(os.environ["HEADRACE_CACHE_DIR"], ignore_errors=True)
        self.handles[handle] = Table.open(self.path)

    @rule(handle=handles, key=keys)
    def get(self, handle, key):
        row = self.model.rows.get(key)
        assert self.handles[handle].get(self.named({"id": key})) == (row and self.named(row))

    @rule(handle=handles, job=st.sampled_from(["compact", "refresh_buckets", "vacuum"]))
    def maintain(self, handle, job):
        getattr(self.handles[handle], job)()

    @rule()
    def forget_history(self):
        self.check_every_version()
        self.oldest = self.handles[0].vacuum(0, force=True).oldest_version

    @rule(handle=handles, data=st.data())
    def restore(self, handle, data):
        table = self.handles[handle]
        version = data.draw(st.integers(max(self.oldest, self.erased_at), table.version))
        result = table.restore(version)
        assert counts(result) == self.model.restore(self.at(version)[0])
        self.has_files_outside_buckets = True
        self.note(result.version)

    @rule(handle=handles, column=st.sampled_from(SCHEMA.names), other=st.sampled_from(SCHEMA.names))
    def rename(self, handle, column, other):
        """Two columns swap their names, and one alone gets a new one."""
        old, table = self.names[column], self.handles[handle]
        changes = {old: f"{old}_"}
        if column != other:
            changes = {old: self.names[other], self.names[other]: old}
        table.alter(rename_columns=changes)
        self.names = {first: changes.get(name, name) for first, name in self.names.items()}
        self.note(table.version)

    @rule(handle=handles, key=keys)
    def erase(self, handle, key):
        self.check_every_version()
        table = self.handles[handle]
        before = table.version
        result = table.erase([self.named({"id": key})])
        assert result.rows == self.model.erase(key)
        self.oldest, self.erased_at = result.oldest_version, result.version
        self.note(before + 1)
        assert table.history(self.named({"id": key})) == []

    @rule(handle=handles, key=keys)
    def readmit(self, handle, key):
        assert self.handles[handle].readmit([self.named({"id": key})]) == self.model.readmit(key)

    @rule(handle=handles, shards=st.integers(1, 5), rewrite=st.booleans())
    def reshard(self, handle, shards, rewrite):
        self.handles[handle].reshard(shards, rewrite=rewrite)
        self.has_files_outside_buckets |= not rewrite

    def teardown(self):
        if not hasattr(self, "path"):
            return
        table = self.handles[0]
        self.check_every_version()
        assert table.verify().problems == ()
        if self.has_files_outside_buckets:
            table.compact(full=True)
        assert sum(bucket.rows for bucket in table.buckets()) == len(self.model.rows)
        assert all(bucket.rows <= 3 for bucket in table.buckets())
        shutil.rmtree(self.path)

    def at(self, version):
        return self.history[max(known for known in self.history if known <= version)]

    def check_every_version(self):
        table = self.handles[0]
        for version in range(self.oldest, table.version + 1):
            (rows, _), names = self.at(version)
            expected = {key: self.named(row, names) for key, row in rows.items()}
            read = [table.to_arrow(version), read_deltalake(self.path, version)]
            for found in read:
                assert {row[names["id"]]: row for row in found.to_pylist()} == expected


@pytest.mark.parametrize("index", ["in memory", "on disk, in slices"])
def test_every_version_equals_a_dictionary_that_took_the_records_singly(index, monkeypatch):
    if index != "in memory":
        monkeypatch.setattr(shard_index, "UNSTORED_ENTRIES_MAX", 0)
        monkeypatch.setattr(index_run, "STEP_ENTRIES", 3)
    run_state_machine_as_test(
        TableAgainstModel, settings=settings(max_examples=30, stateful_step_count=30)
    )


@pytest.mark.slow
@pytest.mark.parametrize("retention", [0, "7d"])
def test_the_model_holds_while_other_threads_compact_refresh_checkpoint_and_vacuum(path, retention):
    options = {"target_row_num": 10, "empty_bucket_threshold": 2, "min_refresh_interval": 0}
    definition = {"sequence": "day", "partition_by": "p", "shards": 2, "options": options}
    table = Table.create(path, key="id", schema=SCHEMA, **definition)
    model, history, pick = Model(SCHEMA.names, ["day"]), {}, random.Random(1)
    finished = threading.Event()

    def repeat(job):
        results = []
        while not finished.is_set():
            results.append(job())
        return results

    jobs = [Table.open(path).compact, table.compact, table.refresh_buckets]
    jobs += [lambda: Table.open(path).vacuum(retention, force=True)] * 2
    with ThreadPoolExecutor(len(jobs)) as pool:
        running = [pool.submit(repeat, job) for job in jobs]
        try:
            for step in range(40):
                operation = pick.choice(["upsert", "upsert", "patch", "delete"])
                batch = [
                    {"id": pick.randrange(80), "day": step + pick.randrange(9), "v": step}
                    | pick.choice([{}, {"p": "x"}])
                    for _ in range(8)
                ]
                result = getattr(table, operation)(batch)
                assert counts(result) == model.apply(operation, batch)
                history[result.version] = dict(model.rows)
        finally:
            finished.set()
        compactions, _, _, vacuums, _ = (job.result() for job in running)

    assert any(done.files_added for done in compactions)
    assert list(path.glob("_delta_log/*.checkpoint.parquet"))
    assert all(by_key(read(path)) == model.rows for read in READERS)
    assert table.verify().problems == ()
    if retention == 0:
        assert any(done.paths for done in vacuums)
        return
    expected = {}
    for version in range(table.version + 1):
        expected = history.get(version, expected)
        assert by_key(read_deltalake(path, version)) == expected
