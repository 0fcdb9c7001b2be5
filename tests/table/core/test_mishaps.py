"""Clocks that leap, disks that fill up, and processes that fork."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import time

import pytest

import headrace
from headrace import Table
from headrace.options import DAY
from headrace.table.maintenance.upkeep import Upkeep
from support.readers import values
from support.tables import counts, open_view, rows, table_with_clock


@pytest.mark.parametrize("days", [30, -30, 36_500])
def test_what_a_table_remembers_outlasts_a_clock_that_leaps_and_comes_back(path, clock, days):
    table = table_with_clock(path, clock, key="id", sequence="n")
    table.upsert(rows([1, 2, None], n=1), idempotency_key="before", on_bad_rows="reject")
    table.delete(rows([1], n=5))

    clock.now += days * DAY
    leapt = Table(open_view(path, clock))
    leapt.delete(rows([2], n=5), idempotency_key="during")
    assert counts(leapt.upsert(rows([1, 2], n=2))) == {"stale": 2}
    leapt.compact()
    Upkeep(open_view(path, clock)).vacuum()
    clock.now -= days * DAY

    table.compact()
    assert counts(table.upsert(rows([1, 2], n=2))) == {"stale": 2}
    assert table.upsert(rows([1, 2, None], n=1), idempotency_key="before").repeated
    assert table.delete(rows([2], n=5), idempotency_key="during").repeated
    assert len(open_view(path).state.segments("rejects")) == 1
    assert len(table.to_arrow(0)) == 2


def test_commits_that_a_slow_clock_has_dated_cost_no_history(path):
    table = headrace.Table.create(path, key="id")
    for version in range(6):
        table.upsert(rows([1], v=version))
    for version in (3, 4, 5):
        os.utime(path / f"_delta_log/{version:020}.json", (time.time() - 30 * DAY,) * 2)

    Upkeep(open_view(path)).vacuum()

    assert [table.to_arrow(n)["v"].to_pylist() for n in range(6)] == [[n] for n in range(6)]


def test_a_clock_that_steps_back_after_a_quiet_time_costs_no_record(path, clock):
    table = table_with_clock(path, clock, key="id", sequence="n")
    table.upsert(rows([1, 2], n=1))
    clock.now += 10 * DAY
    table.upsert(rows([2], n=2))

    clock.now -= 30 * DAY
    table.delete(rows([1], n=5), idempotency_key="during")
    clock.now += 32 * DAY

    assert table.delete(rows([1], n=5), idempotency_key="during").repeated
    assert counts(table.upsert(rows([1], n=2))) == {"stale": 1}


def test_records_still_expire_after_a_clock_was_far_ahead(path, clock):
    table = table_with_clock(path, clock, key="id", sequence="n")
    clock.now += 3650 * DAY
    table.upsert(rows([0], n=1))
    clock.now -= 3650 * DAY
    table.delete(rows([1], n=5))

    for _ in range(8):
        clock.now += DAY
        table.upsert(rows([0], n=1))

    assert counts(table.upsert(rows([1], n=2))) == {"inserted": 1}


def test_a_table_that_is_written_once_a_month_still_forgets_and_is_vacuumed(path, clock):
    table = table_with_clock(path, clock, key="id", sequence="n")
    table.upsert(rows([0], n=1))
    table.delete(rows([1], n=5))

    for _ in range(2):
        clock.now += 30 * DAY
        table.upsert(rows([0], n=1))

    assert open_view(path).state.segments("tombstones") == []
    with pytest.raises(headrace.VersionNotFound):
        table.to_arrow(0)


ON_A_SMALL_DISK = """
import os, pathlib, shutil, sys
import headrace

disk = pathlib.Path(sys.argv[1])
table = headrace.Table.create(disk / "t", "id", sequence="n")
table.upsert([{"id": key, "n": 0, "v": "first"} for key in range(100)])

def listing():
    return {file for file in disk.rglob("*") if file.is_file()}

def fill(leaving):
    (disk / "filler").write_bytes(b"")
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - leaving))

# Each round has room for one more page, so each of a write's files fails in its turn.
batch = [{"id": key, "n": 1, "v": os.urandom(200).hex()} for key in [*range(50), None]]
for pages in range(100):
    fill(leaving=4096 * pages)
    before = listing()
    try:
        table.upsert(batch, idempotency_key="k", on_bad_rows="reject")
        break
    except headrace.StorageError as error:
        assert "No space left" in str(error), error
        assert listing() == before, listing() - before
assert 5 < pages < 99 and table.version == 1 and table.verify().ok

fill(leaving=1 << 20)
table.compact(full=True)
orphan = disk / "t" / "left-by-a-crash.parquet"
orphan.write_bytes(b"x")
os.utime(orphan, (0, 0))
fill(leaving=0)
assert table.vacuum(0, force=True).size > 20_000 and not orphan.exists()
print(len(table.to_arrow()))
"""


def test_a_write_that_fills_the_disk_gives_the_space_back_and_vacuum_needs_none(tmp_path):
    mounted = 'mount -t tmpfs -o size=4m small "$0" && "$@"'
    on_its_own_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounted, tmp_path]
    try:
        subprocess.run([*on_its_own_disk, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs to mount a small tmpfs, in a namespace of its own")

    program = [sys.executable, "-c", ON_A_SMALL_DISK, tmp_path]
    done = subprocess.run([*on_its_own_disk, *program], capture_output=True, text=True)

    assert (done.stderr, done.stdout) == ("", "100\n")


AFTER_A_FORK = """
import os, signal, sys
import headrace

def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            print(work(), flush=True)
        except headrace.InvalidUsage as error:
            print("spawn" in str(error) and "refused", flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

table = headrace.Table.create(sys.argv[1], "id", schema={"id": "int64"})
in_a_child(lambda: table.upsert([{"id": 1}]).inserted)
table.upsert([{"id": 2}])
in_a_child(lambda: table.upsert([{"id": 3}]))
in_a_child(lambda: headrace.Table.open(sys.argv[1]).get({"id": 1}))
in_a_child(lambda: len(table.to_arrow()))
"""


def test_a_forked_child_works_or_is_refused_at_once(path):
    program = [sys.executable, "-W", "ignore", "-c", AFTER_A_FORK, path]

    assert subprocess.check_output(program, text=True).split() == ["1", "refused", "refused", "2"]


def test_a_table_can_be_handed_to_another_process(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1], v="parent"))

    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(table.upsert, [rows([2], v="child")]).inserted == 1

    assert values(path) == {1: "parent", 2: "child"}
    assert pickle.loads(pickle.dumps(table)).version == 1
