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


class TableAgainstModel(RuleBasedStateMachine):
    @initialize(
        sequence=st.sampled_from([(), ("day",), ("day", "step")]),
        partition_by=st.sampled_from([(), ("p",), ("p", "day")]),
        shards=st.sampled_from([1, 3]),
        deletion_vectors=st.sampled_from([True, True, False]),
    )
    def create(self, **definition):
        self.path = Path(tempfile.mkdtemp())
        options = {"target_row_num": 3, "compact_min_files": 3, "checkpoint_interval": 4}
        first = Table.create(self.path, key="id", schema=SCHEMA, options=options, **definition)
        self.handles = [first, Table.open(self.path)]
        self.model = Model(SCHEMA.names, definition["sequence"])
        self.history, self.oldest = {0: {}}, 0

    @rule(
        handle=st.integers(0, 1),
        operation=st.sampled_from(["upsert", "upsert", "patch", "delete"]),
        batch=records,
    )
    def write(self, handle, operation, batch):
        result = getattr(self.handles[handle], operation)(batch)
        assert counts(result) == self.model.apply(operation, batch)
        assert self.history.setdefault(result.version, dict(self.model.rows)) == self.model.rows

    @rule(handle=st.integers(0, 1), lose_index=st.booleans())
    def reopen(self, handle, lose_index):
        if lose_index:
            shutil.rmtree(os.environ["HEADRACE_CACHE_DIR"], ignore_errors=True)
        self.handles[handle] = Table.open(self.path)

    @rule(handle=st.integers(0, 1), key=st.integers(0, 14))
    def get(self, handle, key):
        assert self.handles[handle].get({"id": key}) == self.model.rows.get(key)

    @rule(handle=st.integers(0, 1), job=st.sampled_from(["compact", "refresh_buckets", "vacuum"]))
    def maintain(self, handle, job):
        getattr(self.handles[handle], job)()

    @rule()
    def forget_history(self):
        self.check_every_version()
        self.oldest = self.handles[0].vacuum(0, force=True).oldest_version

    def teardown(self):
        if not hasattr(self, "path"):
            return
        table = self.handles[0]
        self.check_every_version()
        assert table.verify().problems == ()
        assert sum(bucket.rows for bucket in table.buckets()) == len(self.model.rows)
        assert all(bucket.rows <= 3 for bucket in table.buckets())
        shutil.rmtree(self.path)

    def check_every_version(self):
        table, expected = self.handles[0], {}
        for version in range(table.version + 1):
            expected = self.history.get(version, expected)
            if version >= self.oldest:
                assert by_key(read_deltalake(self.path, version)) == expected
                assert by_key(table.to_arrow(version)) == expected


@pytest.mark.parametrize("index", ["in memory", "on disk, in slices"])
def test_every_version_equals_a_dictionary_that_took_the_records_singly(index, monkeypatch):
    if index != "in memory":
        monkeypatch.setattr(shard_index, "UNSTORED_ENTRIES_MAX", 0)
        monkeypatch.setattr(index_run, "STEP_ENTRIES", 3)
    run_state_machine_as_test(
        TableAgainstModel, settings=settings(max_examples=30, stateful_step_count=25)
    )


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
