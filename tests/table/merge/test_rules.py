"""The merge rules against the model, with no table on disk."""

import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from headrace.errors import BadRows
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.fit.conform import conform
from headrace.table.core.definition import Definition
from headrace.table.core.keys.hashing import Grouped, hash_keys
from headrace.table.merge.choice import choose_rule
from headrace.table.merge.effects import EFFECTS
from headrace.table.merge.keyed import StoredKeys, judge_changes
from headrace.table.merge.patch import Patch
from headrace.table.merge.protocol import StoredRows
from headrace.table.merge.replace import Replace
from support.model import Model

SCHEMA = pa.schema(
    {"id": pa.int64(), "day": pa.int64(), "step": pa.string(), "p": pa.string(), "v": pa.int64()}
)
SEQUENCES = [(), ("day",), ("day", "step")]
WHOLE, ANY = ["upsert", "upsert", "delete"], ["upsert", "patch", "patch", "delete"]
SEEDS = range(6)


class Memory:
    """Rows and sequences in dictionaries. It drives a rule as `plan_write` does."""

    def __init__(self, sequence=(), rule=None):
        self.definition = Definition(key=["id"], sequence=list(sequence))
        self.rule, self.rows, self.sequences = rule, {}, {}
        self.read = None  # The columns and ids that the last write asked for.

    def write(self, records, *, is_late=False, snapshots=None):
        """Merge pairs of an operation and a record as one write, and return their effects."""
        batches = [
            Batch(rows=pa.Table.from_pylist([record]), operation=Operation(operation))
            for operation, record in records
        ]
        changes = conform(batches, SCHEMA, self.definition.roles)
        assert not changes.rejects
        changes = replace(changes, snapshots=snapshots and np.array(snapshots))
        grouped = Grouped.by_key(hash_keys(changes.rows.select(["id"]), [None]))
        ids = np.empty(len(grouped.keys), np.int64)
        ids[grouped.key] = changes.rows["id"].to_numpy()[grouped.record]

        keyed = judge_changes(self.definition, changes, grouped, self._keys(ids), is_late=is_late)
        rule = self.rule or choose_rule(self.definition, {}, keyed)
        edits = rule.apply(keyed, self._cells(ids, rule.stored_columns(keyed)))
        check_promises(edits, keyed, ids)
        self._store(edits, ids)
        return [EFFECTS[effect] for effect in edits.effects]

    def _keys(self, ids):
        known = np.flatnonzero([key in self.sequences for key in ids])
        columns = [
            pa.array([self.sequences[key][number] for key in ids[known]], SCHEMA.field(name).type)
            for number, name in enumerate(self.definition.sequence)
        ]
        has_row = np.array([key in self.rows for key in ids])
        return StoredKeys(has_row, [(known, columns)] if len(known) else [])

    def _cells(self, ids, wanted):
        columns, keys, _ = wanted or ([], np.zeros(0, np.int64), None)
        self.read = set(columns), set(ids[keys].tolist())
        keys, position = keys[::-1], np.full(len(ids), -1)  # A rule may assume no order.
        position[keys] = np.arange(len(keys))
        rows = pa.Table.from_pylist([self.rows[key] for key in ids[keys]], SCHEMA)
        return StoredRows(rows.select(columns), position)

    def _store(self, edits, ids):
        for key in ids[edits.removed]:
            del self.rows[key]
        self.rows |= {row["id"]: row for row in edits.rows.to_pylist()}
        for keys, sequence in (edits.written, edits.deleted):
            for at, key in enumerate(ids[keys]):
                self.sequences[key] = [column[at].as_py() for column in sequence]


def check_promises(edits, changes, ids):
    written, deleted = edits.written.keys.tolist(), edits.deleted.keys.tolist()
    assert len(edits.effects) == len(changes.rows)
    assert (written, deleted) == (sorted(set(written)), sorted(set(deleted) - set(written)))
    assert edits.removed.tolist() == [k for k in sorted(written + deleted) if changes.has_row[k]]
    assert edits.rows.schema == changes.rows.schema
    assert sorted(edits.position) == list(range(len(edits.rows)))
    assert edits.rows["id"].take(edits.position).to_pylist() == ids[written].tolist()


def history(pick, operations, count=40):
    """Few keys and sequences, so that repeats, ties and returns after a delete are common."""
    records = []
    for number in range(count):
        record = {
            "id": pick.randrange(6),
            "day": number // 8 + pick.randrange(3),
            "step": pick.choice(["a", "ab", "b"]),
        }
        optional = {"p": pick.choice(["x", "y", None]), "v": pick.choice([number, None])}
        record |= {name: value for name, value in optional.items() if pick.random() < 0.6}
        records.append((pick.choice(operations), record))
    return records


def split(pick, records):
    cuts = sorted(pick.sample(range(1, len(records)), pick.choice([0, 1, 4, 12])))
    return [records[start:stop] for start, stop in pairwise([0, *cuts, len(records)])]


def singly(model, records):
    return [effect for operation, record in records for effect in model.apply(operation, [record])]


def record(key, day, **cells):
    return {"id": key, "day": day, "step": "a", **cells}


@pytest.mark.parametrize("sequence", SEQUENCES, ids=len)
@pytest.mark.parametrize(
    ("rule", "operations"),
    [(Replace(), WHOLE), (Patch({}), WHOLE), (Patch({}), ANY), (None, ANY)],
    ids=["replace", "patch of whole rows", "patch", "as chosen"],
)
def test_however_records_are_batched_a_rule_equals_the_model(rule, operations, sequence):
    seen = Counter()
    for seed in SEEDS:
        pick, memory, model = (
            random.Random(seed),
            Memory(sequence, rule),
            Model(SCHEMA.names, sequence),
        )
        for records in split(pick, history(pick, operations)):
            effects = memory.write(records)
            assert effects == singly(model, records), seed
            assert memory.rows == model.rows, seed
            seen.update(effects)
    assert set(seen) == set(EFFECTS) - (set() if sequence else {"stale"})


def test_text_that_holds_numbers_is_ordered_as_the_numbers_are():
    for seed in SEEDS:
        pick, memory, model = random.Random(seed), Memory(["step"]), Model(SCHEMA.names, ["day"])
        records = [
            (operation, cells | {"day": cells["day"] + 7, "step": str(cells["day"] + 7)})
            for operation, cells in history(pick, ANY)
        ]
        for some in split(pick, records):
            assert memory.write(some) == singly(model, some), seed
            assert memory.rows == model.rows, seed


def test_late_records_leave_the_rows_that_they_would_have_left_on_time():
    for seed in SEEDS:
        pick, memory, model = random.Random(seed), Memory(["day"]), Model(SCHEMA.names, ["day"])
        on_time = history(pick, WHOLE, 16)
        overtaken = {cells["id"] for _, cells in on_time}
        late = [pair for pair in history(pick, WHOLE, 16) if pair[1]["id"] in overtaken]
        memory.write(on_time)
        memory.write(late, is_late=True)
        singly(model, late + on_time)
        assert memory.rows == model.rows, seed


def test_without_a_sequence_a_late_record_is_stale():
    assert Memory().write([("upsert", record(1, 1))], is_late=True) == ["stale"]


@pytest.mark.parametrize("is_one_write", [True, False])
def test_a_snapshots_row_does_not_make_a_change_from_a_lower_position_stale(is_one_write):
    memory = Memory(["day"])
    records = [("upsert", record(1, day, v=day)) for day in (3, 9, 2, 5)]
    snapshots = [False, True, False, False]
    parts = [slice(None)] if is_one_write else [slice(n, n + 1) for n in range(4)]

    effects = [e for part in parts for e in memory.write(records[part], snapshots=snapshots[part])]

    assert effects == ["inserted", "updated", "stale", "updated"]
    assert memory.rows[1]["v"] == 5


def test_a_patch_reads_only_the_keys_and_columns_that_no_record_gives():
    memory = Memory(["day"])
    memory.write([("upsert", record(key, 5, p="x", v=0)) for key in range(5)])
    assert memory.read == (set(), set())

    memory.write(
        [
            ("patch", record(0, 6, v=1)),
            ("patch", record(1, 4)),  # Stale.
            ("patch", record(2, 6, v=1)),
            ("patch", record(2, 6, p="y")),  # Whole, with the one before.
            ("patch", record(3, 6)),
            ("delete", record(3, 6)),
            ("delete", record(4, 6)),
            ("patch", record(4, 6)),
            ("patch", record(9, 6)),  # New.
        ]
    )

    assert memory.read == ({"p"}, {0})


@pytest.mark.parametrize("operation", ["upsert", "patch"])
def test_rows_are_written_in_the_order_of_their_last_records(operation):
    memory = Memory()
    memory.write([(operation, record(key, 1)) for key in (5, 3, 8, 5, 1)])
    assert list(memory.rows) == [3, 8, 5, 1]


def test_a_patch_may_leave_out_a_required_column_only_if_the_row_is_stored():
    required = {"p": {"name": "p", "type": "string", "nullable": False}}
    memory = Memory(rule=Patch(required))
    memory.write([("upsert", record(1, 1, p="x"))])

    assert memory.write([("patch", record(1, 2))]) == ["updated"]
    with pytest.raises(BadRows, match="breaks NOT NULL in column 'p'"):
        memory.write([("patch", record(2, 2))])
