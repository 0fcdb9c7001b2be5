import os
import shutil
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from headrace import Table
from headrace.table import index_build, shard_index
from support.model import Model
from support.readers import by_key, read_deltalake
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
        options = {"target_row_num": 3}
        first = Table.create(self.path, key="id", schema=SCHEMA, options=options, **definition)
        self.handles = [first, Table.open(self.path)]
        self.model = Model(SCHEMA.names, definition["sequence"])
        self.history = {0: {}}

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

    def teardown(self):
        if not hasattr(self, "path"):
            return
        table = self.handles[0]
        expected = {}
        for version in range(table.version + 1):
            expected = self.history.get(version, expected)
            assert by_key(read_deltalake(self.path, version)) == expected
            assert by_key(table.to_arrow(version)) == expected
        assert sum(bucket.rows for bucket in table.buckets()) == len(self.model.rows)
        assert all(bucket.rows <= 3 for bucket in table.buckets())
        shutil.rmtree(self.path)


@pytest.mark.parametrize("index", ["in memory", "on disk, in slices"])
def test_every_version_equals_a_dictionary_that_took_the_records_singly(index, monkeypatch):
    if index != "in memory":
        monkeypatch.setattr(shard_index, "UNSTORED_ENTRIES_MAX", 0)
        monkeypatch.setattr(index_build, "STEP_ENTRIES", 3)
    run_state_machine_as_test(
        TableAgainstModel, settings=settings(max_examples=30, stateful_step_count=25)
    )
