import io
import itertools
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import StorageError, Table
from headrace.options import Options
from headrace.sources.landing.polling.poller import split_into_batches
from headrace.storage.backend import FileEntry
from headrace.storage.storage import Storage
from support.files import drop
from support.landing import AT_ONCE, Landing
from support.readers import values
from support.tables import before_next_commit


@pytest.fixture
def table(path):
    return Table.create(path, key="id", shards=2, options=AT_ONCE)


def parquet(**columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue()


def test_files_load_by_time_then_path_and_only_once(landing, path, table):
    drop(landing, "z.csv", "id,v\n1,z\n2,z\n3,z\n", modified=100)
    drop(landing, "b.jsonl", [{"id": 1, "v": "b"}], modified=200)
    drop(landing, "a/a.parquet", parquet(id=[1, 2], v=["a", "a"]), modified=200)

    assert Landing(landing, path).run() == 1
    assert Landing(landing, path).run() == 0
    assert values(path) == {1: "b", 2: "a", 3: "z"}


@pytest.mark.parametrize(
    "name",
    [".a.csv", "_SUCCESS", "~$a.csv", "a.tmp", "a.part", "a.crdownload", "a._COPYING_", "_t/a.csv"],
)
def test_hidden_and_unfinished_files_are_ignored(landing, path, table, name):
    drop(landing, name, "id\n1\n")

    assert Landing(landing, path).poll() == 0


def test_a_file_waits_until_it_has_settled_and_none_overtakes_it(landing, path, clock):
    Table.create(path, key="id", options={"settle_time": "1h"})
    folder = Landing(landing, path, clock)
    clock.now += 7200
    drop(landing, "growing.csv", "id\n1\n", modified=clock.now)
    drop(landing, "from-the-future.csv", "id\n2\n", modified=clock.now + 10**6)
    assert folder.poll() == 0

    clock.now += 3599
    drop(landing, "growing.csv", "id\n1\n3\n", modified=clock.now)
    clock.now += 3599
    assert folder.poll() == 0
    clock.now += 1
    assert folder.poll() == 2


def test_a_file_waits_only_the_settle_time_after_the_clock_is_set_back(landing, path, clock):
    Table.create(path, key="id", options={"settle_time": "1h"})
    folder = Landing(landing, path, clock)
    clock.now += 10**6
    drop(landing, "a.csv", "id\n1\n", modified=clock.now)
    assert folder.poll() == 0

    clock.now -= 10**6
    assert folder.poll() == 0
    clock.now += 3601
    assert folder.poll() == 1


def test_a_fresh_copy_with_an_old_date_waits_too(landing, path):
    Table.create(path, key="id", options={"settle_time": "1h"})
    drop(landing, "a.csv", "id\n1\n", modified=time.time() - 7200)

    assert Landing(landing, path).poll() == 0


def test_batches_respect_their_limits_but_a_first_file_always_fits():
    files = [FileEntry(str(size), size, 0) for size in (150, 40, 70, 10)]

    def sizes(**limits):
        return [[f.size for f in batch] for batch in split_into_batches(files, Options(**limits))]

    assert sizes(max_bytes_per_batch=100) == [[150], [40], [70, 10]]
    assert sizes(max_files_per_batch=3) == [[150, 40, 70], [10]]


def test_a_path_with_new_content_is_a_new_file(landing, path, table):
    drop(landing, "a.csv", "id,v\n1,a\n")
    Landing(landing, path).run()
    drop(landing, "a.csv", "id,v\n1,b\n")

    Landing(landing, path).run()

    assert values(path) == {1: "b"}


def test_a_file_that_changes_or_goes_after_it_was_logged_is_skipped_with_a_reason(
    landing, path, table
):
    worker = Landing(landing, path)
    drop(landing, "changes.csv", "id,v\n1,old\n")
    gone = drop(landing, "goes.csv", "id,v\n2,old\n")
    worker.poll()
    drop(landing, "changes.csv", "id,v\n1,new and longer\n")
    gone.unlink()

    worker.run()

    assert values(path) == {1: "new and longer"}
    assert worker.totals == {"files_loaded": 1, "files_skipped": 2, "inserted": 1}
    assert [reject.reason.split()[1:3] for reject in worker.rejects] == [
        ["changed", "before"],
        ["was", "removed"],
    ]


def test_a_missing_folder_is_an_error_and_its_files_are_not_given_up(landing, path, table):
    drop(landing, "a.csv", "id,v\n1,a\n")
    worker = Landing(landing, path)
    worker.poll()
    away = landing.rename(landing.with_name("away"))

    for step in (worker.poll, worker.loader.load):
        with pytest.raises(StorageError, match="landing"):
            step()
    away.rename(landing)
    worker.run()
    assert values(path) == {1: "a"}


def test_files_that_cannot_be_taken_are_set_aside_and_block_nothing(landing, path, table):
    drop(landing, "1.csv", "id,v\n1,a\n,no key\n")
    drop(landing, "2.parquet", b"PAR1 and then nothing")
    drop(landing, "3.csv", "other\n" + "1\n" * 100)
    drop(landing, "4.parquet", parquet(id=[4], v=["d"], took=pa.array([1], pa.duration("s"))))
    drop(landing, "new\nline.csv", "id,v\n5,e\n")
    drop(landing, "6 [é] %20.csv", "id,v\n6,f\n")
    worker = Landing(landing, path, chunk_bytes=50)

    worker.run()

    assert values(path) == {1: "a", 6: "f"}
    assert worker.totals == {"files_loaded": 2, "files_rejected": 4, "inserted": 2, "rejected": 1}
    assert [(reject.origin, reject.line) for reject in worker.rejects] == [
        ("1.csv", 3),
        ("2.parquet", None),
        ("3.csv", None),
        ("4.parquet", None),
        ("new\nline.csv", None),
    ]
    assert worker.run() == 0


def test_files_without_rows_are_done_even_before_the_table_has_columns(landing, path, table):
    drop(landing, "1.csv", "id,v\n")
    drop(landing, "2.csv", "id,v\n,no key\n")
    Landing(landing, path).run()
    assert (Landing(landing, path).run(), table.version) == (0, None)

    table.upsert([{"id": 1, "v": "a"}])

    worker = Landing(landing, path)
    assert (worker.run(), len(worker.rejects), values(path)) == (0, 1, {1: "a"})


def test_two_loaders_apply_a_file_once(landing, path, table, monkeypatch):
    drop(landing, "a.csv", "id,v\n1,a\n")

    def rival():
        Landing(landing, path).run()
        table.upsert([{"id": 1, "v": "newer"}])

    before_next_commit(monkeypatch, rival)
    worker = Landing(landing, path)

    assert worker.run() == 0
    assert (values(path), worker.totals) == ({1: "newer"}, {"files_loaded": 1, "inserted": 1})


class Killed(BaseException):
    pass


def test_a_crash_after_any_write_loses_and_repeats_nothing(landing, path, monkeypatch):
    drop(landing, "1.csv", "id,v\n")
    drop(landing, "2.csv", "id,v\n" + "".join(f"{n % 4},csv{n}\n" for n in range(8)) + ",bad\n")
    drop(landing, "3.jsonl", [{"id": 0, "v": "json"}, {"id": 9, "v": "json"}])
    writes_left = [0]

    def dying_after(write):
        def wrapped(*arguments, **keywords):
            if writes_left[0] <= 0:
                raise Killed
            result = write(*arguments, **keywords)
            writes_left[0] -= 1
            if writes_left[0] <= 0:
                raise Killed
            return result

        return wrapped

    for name in ("write", "create", "delete"):
        monkeypatch.setattr(Storage, name, dying_after(getattr(Storage, name)))
    for crash_point in itertools.count(1):
        writes_left[0] = 10**6
        shutil.rmtree(path, ignore_errors=True)
        Table.create(path, key="id", shards=2, options=AT_ONCE | {"max_files_per_batch": 2})
        writes_left[0] = crash_point
        try:
            Landing(landing, path, chunk_bytes=30, commit_bytes=1).run()
            break
        except Killed:
            writes_left[0] = 10**6
        worker = Landing(landing, path, chunk_bytes=45, commit_bytes=1)
        worker.run()

        assert values(path) == {0: "json", 1: "csv5", 2: "csv6", 3: "csv7", 9: "json"}
        assert worker.totals == {"files_loaded": 3, "inserted": 5, "updated": 5, "rejected": 1}
        assert [reject.line for reject in worker.rejects] == [10]
    assert crash_point > 15


@pytest.mark.parametrize(("commit_bytes", "loaded"), [(10**6, 0), (1, 20)])
def test_a_file_that_fails_late_writes_nothing_or_says_how_much(
    landing, path, table, commit_bytes, loaded
):
    drop(landing, "a.parquet", parquet(id=[-1], v=["before"]))
    lines = "".join(f"{key:2},v\n" for key in range(25))
    drop(landing, "b.csv", f"id,v\n{lines}".encode() + b"99,\x81\n")
    worker = Landing(landing, path, chunk_bytes=50, commit_bytes=commit_bytes)

    worker.run()

    (reject,) = worker.rejects
    assert len(values(path)) == 1 + loaded
    assert reject.reason.endswith("(Its first 21 lines are loaded.)") == bool(loaded)


def test_a_link_that_leads_nowhere_or_in_a_circle_stops_no_listing(landing, path, table):
    (landing / "self").symlink_to("self")
    (landing / "up").symlink_to(".")
    drop(landing, "a.csv", "id\n1\n")

    assert Landing(landing, path).poll() == 1
