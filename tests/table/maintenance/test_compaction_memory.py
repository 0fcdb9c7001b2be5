"""Compaction decodes a bounded amount at a time, and gives back the space of a failed step."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import ColumnProperties, WriterProperties, write_deltalake

from headrace import CommitUnknown, CorruptTable, HeadraceError, StorageError, Table
from headrace.table.core.transaction import AFTER_COMMIT, BEFORE_COMMIT, STAGING_ROWS
from headrace.table.maintenance import compaction, compaction_policy
from support.files import actions, data_files, live_files
from support.tables import before_next_commit, open_view, rows

STEP = 1 << 20
MANUAL = {"compact_min_files": 1000, "compact_masked_percent": 100}
LONG = "x" * 10_000

_pools = []  # A pool must outlive every buffer that it gave out.


@pytest.fixture
def peak_steps(monkeypatch):
    """Scale a step down. Return a function that runs work, and gives Arrow's peak in steps."""
    monkeypatch.setattr(compaction_policy, "STEP_BYTES", STEP)
    monkeypatch.setattr("headrace.delta.data.decoded_size.BATCH_BYTES_MAX", STEP // 10)

    def measure(work):
        usual = pa.default_memory_pool()
        _pools.append(pool := pa.proxy_memory_pool(usual))
        pa.set_memory_pool(pool)
        try:
            work()
        finally:
            pa.set_memory_pool(usual)
        return pool.max_memory() / STEP

    return measure


def check_compaction(table, path, peak_steps, *, full=True):
    before = table.to_arrow().sort_by("id")
    inputs = live_files(path)

    assert peak_steps(lambda: table.compact(full=full)) < 6

    assert table.to_arrow().sort_by("id").equals(before)
    assert live_files(path) - inputs
    for file in live_files(path) - inputs:
        keys = pq.read_table(file, columns=["id"])["id"].to_pylist()
        assert keys == sorted(keys)
    for _ in range(2):
        table.compact(full=full)
    assert table.compact(full=full).files_added == 0
    assert table.verify().problems == ()


def sparse(keys):
    columns = {f"c{n}": pa.array(keys, pa.float64(), mask=keys % 50 != n) for n in range(50)}
    return pa.table({"id": keys, **columns})


SHAPES = {
    "sparse": (sparse, 500),
    "text": (lambda keys: rows(keys.tolist(), v=LONG), 20),
    "nested": (lambda keys: rows(keys.tolist(), v={"texts": [LONG[:1000]] * 10}), 20),
}


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_step_is_bounded_by_decoded_bytes(path, peak_steps, shape, full):
    table, (make, count) = Table.create(path, key="id", options=MANUAL), SHAPES[shape]
    for number in range(50):
        table.upsert(make(np.arange(count) * 50 + number))

    check_compaction(table, path, peak_steps, full=full)

    assert len(live_files(path)) <= 13


def test_routine_compaction_merges_files_of_which_a_step_holds_only_a_few(path, peak_steps):
    table = Table.create(path, key="id")

    def write():
        for start in range(0, 1000, 20):
            table.upsert(rows(range(start, start + 20), v=LONG))

    assert peak_steps(write) < 6
    assert len(live_files(path)) <= 20


def test_files_that_the_release_wrote_are_compacted_within_the_bound(path, peak_steps, released):
    program = f"""
        table = Table.create(sys.argv[1], key="id", options={MANUAL})
        for start in (0, 1):
            table.upsert([{{"id": n, "v": "x" * 1000}} for n in range(start, 10_000, 2)])
        table.delete([{{"id": 0}}, {{"id": 1}}])
    """
    released.run(program, path)

    check_compaction(Table.open(path), path, peak_steps)


def test_columns_that_came_after_a_file_count_towards_a_step(path, peak_steps):
    table = Table.create(path, key="id", options=MANUAL)
    for start in range(0, 30_000, 1000):
        table.upsert(pa.table({"id": range(start, start + 1000)}))
    table.upsert(sparse(np.arange(30_000, 30_050)))

    check_compaction(table, path, peak_steps)


def test_buckets_whose_masked_rows_were_the_short_ones_stay_within_the_bound(path, peak_steps):
    table = Table.create(path, key="id", partition_by="p", options=MANUAL)
    table.upsert(
        [
            {"id": key, "p": key // 4000, "v": LONG if key % 4000 >= 3850 else ""}
            for key in range(32_000)
        ]
    )
    table.delete(rows(key for key in range(32_000) if key % 4000 < 3850))

    check_compaction(table, path, peak_steps)


def test_narrow_rows_with_low_keys_do_not_keep_wide_ones_from_being_moved(path, peak_steps):
    table = Table.create(path, key="id", options=MANUAL)
    table.upsert(rows(range(1100), v=""))
    table.upsert(rows(range(1100, 1190), v=LONG))
    table.delete(rows([1100]))
    steps = iter(range(10))
    compaction.REWRITING.enable(lambda bucket: next(steps))

    table.compact(full=True)

    assert not any(file.vector for file in open_view(path).snapshot.files.values())


PREFIXES = WriterProperties(
    column_properties={"v": ColumnProperties(dictionary_enabled=False, encoding="DELTA_BYTE_ARRAY")}
)


@pytest.mark.parametrize("deletion_vectors", [True, False])
@pytest.mark.parametrize(
    ("values", "properties"),
    [
        (["short"] * 100 + [LONG] * 1000, None),
        ([[]] * 100 + [[LONG]] * 1000, None),
        ([LONG] * 1100, PREFIXES),
    ],
    ids=["dictionary", "list", "prefixes"],
)
def test_another_programs_row_group_is_decoded_in_parts(
    path, peak_steps, values, properties, deletion_vectors
):
    keys = random.Random(0).sample(range(1100), 1100)
    write_deltalake(path, pa.table({"id": keys, "v": values}), writer_properties=properties)
    table = Table.adopt(path, key="id", shards=2, deletion_vectors=deletion_vectors)

    check_compaction(table, path, peak_steps)


def test_the_tag_of_an_output_counts_only_its_own_rows(path):
    write_deltalake(path, pa.table({"id": range(400), "v": [[LONG]] * 400}))
    table = Table.adopt(path, key="id", shards=4)

    table.compact(full=True)

    tags = [int(add["tags"]["headrace.bytes"]) for add in actions(path, table.version, "add")]
    assert (len(tags), sum(tags)) == (4, pytest.approx(400 * len(LONG), rel=0.01))


def two_buckets(path):
    table = Table.create(path, key="id", partition_by="p", options=MANUAL)
    for start in (0, 10):
        table.upsert([{"id": key, "p": key % 2} for key in range(start, start + 10)])
    return table


def stored(path):
    return data_files(path) | set(path.rglob("deletion_vector_*"))


def test_running_out_of_memory_is_a_clear_error(path):
    table = two_buckets(path)

    def fail(*_):
        raise pa.ArrowMemoryError("malloc of size 1073741824 failed")

    STAGING_ROWS.enable(fail)
    with pytest.raises(HeadraceError, match="ran out of memory"):
        table.compact()


@pytest.mark.parametrize("error", [StorageError("No space left on device."), RuntimeError("bug")])
def test_a_failure_after_some_outputs_deletes_them(path, error):
    write_deltalake(path, pa.table({"id": range(100)}))
    table, written = Table.adopt(path, key="id", shards=4), []

    def write_two(rows):
        if len(written) == 2:
            raise error
        written.append(rows)

    STAGING_ROWS.enable(write_two)
    with pytest.raises(type(error)):
        table.compact(full=True)

    assert (len(written), stored(path)) == (2, set())


def test_a_damaged_input_leaves_no_output(path, peak_steps):
    for start in (0, 300):
        batch = pa.table({"id": range(start, start + 300), "v": [LONG] * 300})
        write_deltalake(path, batch.slice(0, 300 - start // 2), mode="append")
    table = Table.adopt(path, key="id")
    last = min(live_files(path), key=lambda file: pq.read_metadata(file).num_rows)
    last.write_bytes(bytes(last.stat().st_size))

    with pytest.raises(CorruptTable, match=last.name):
        table.compact(full=True)

    assert stored(path) == set()


@pytest.mark.parametrize("has_landed", [False, True])
def test_a_failed_commit_keeps_outputs_and_vectors_only_if_it_may_have_landed(
    path, monkeypatch, has_landed
):
    table, before = two_buckets(path), set()

    def race_and_fail():
        Table.open(path).delete(rows([0]))
        before.update(stored(path) - outputs())
        (AFTER_COMMIT if has_landed else BEFORE_COMMIT).enable(fail)

    def outputs():
        return data_files(path) - inputs

    def fail(operation):
        if not has_landed:
            raise StorageError("No space left on device.")
        raise CommitUnknown("The reply was lost.")

    inputs = data_files(path)
    before_next_commit(monkeypatch, race_and_fail)
    with pytest.raises(StorageError):
        table.compact()

    assert len(stored(path) - before) == (3 if has_landed else 0)
    assert sorted(Table.open(path).to_arrow()["id"].to_pylist()) == list(range(1, 20))


def test_long_rows_that_lie_together_make_no_large_row_group(path, monkeypatch):
    monkeypatch.setattr("headrace.delta.data.encoding.ROW_GROUP_BYTES", STEP // 10)
    table = Table.create(path, key="id")

    table.upsert(rows(range(3000), v="") + rows(range(3000, 3100), v=LONG))

    (footer,) = map(pq.read_metadata, data_files(path))
    sizes = [footer.row_group(n).total_byte_size for n in range(footer.num_row_groups)]
    assert max(sizes) < STEP // 4
