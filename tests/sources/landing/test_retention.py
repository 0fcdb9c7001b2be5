import pytest

from headrace import Table
from headrace.sources.landing.seen_log import due_seen_logs
from headrace.table.admin.altering import set_options
from support.files import age, drop
from support.landing import AT_ONCE, Landing
from support.readers import values
from support.tables import open_view

DAY = 86_400


@pytest.fixture
def start(landing, path, clock):
    """Start a worker, with these options from now on."""
    clock.now += 60  # Files that the test has just written are then settled.

    def with_changes(**options):
        if not path.exists():
            Table.create(path, key="id", options=AT_ONCE)
        store = open_view(path)
        set_options(store, options)
        return Landing(landing, path, clock)

    return with_changes


@pytest.fixture
def land(landing, clock):
    def days_old(days, key, value=1):
        return drop(landing, f"{key}-{value}.csv", f"id,v\n{key},{value}\n", clock.now - days * DAY)

    return days_old


def reasons(worker):
    return {entry.path: why for entry, why in worker.folder.list_files().too_old.items()}


@pytest.mark.parametrize(
    ("retention", "loaded", "kept"), [("7d", {2, 3}, {3}), (None, {1, 2, 3}, {1, 2, 3})]
)
def test_retention_skips_older_files_and_compaction_drops_older_entries(
    start, land, path, clock, retention, loaded, kept
):
    worker = start(input_retention=retention)
    for key, days in [(1, 8), (2, 7), (3, 1)]:
        land(days, key)

    worker.run()
    clock.now += DAY
    worker.log.compact()

    assert set(values(path)) == loaded
    assert {int(name[0]) for name in start().fates} == kept
    assert start().run() == 0


def test_the_soft_limit_follows_the_newest_file_and_spares_the_first_listing(start, landing, path):
    worker = start(max_file_age=10, max_files_per_batch=1)
    for time in (5, 20):
        drop(landing, f"{time}.csv", f"id,v\n{time},1\n", modified=time)
    worker.run()
    worker.log.compact()

    for time in (9, 10):
        drop(landing, f"{time}.csv", f"id,v\n{time},1\n", modified=time)
    worker = start()
    worker.run()

    assert set(values(path)) == {5, 10, 20}
    assert "max_file_age" in reasons(worker)["9.csv"]
    assert set(worker.fates) == {"5.csv", "10.csv", "20.csv"}


@pytest.mark.parametrize("change", ["the retention is raised", "the clock steps back"])
def test_a_purged_file_is_never_replayed(start, land, path, clock, change):
    worker = start(input_retention="1d")
    land(0.5, key=1, value=1)
    worker.run()
    clock.now += 2 * DAY
    land(0, key=1, value=2)
    worker.run()
    assert worker.log.compact() == 1

    if change == "the clock steps back":
        clock.now -= 2 * DAY
    worker = start(**({"input_retention": "30d"} if "raised" in change else {}))
    worker.log.compact()

    assert (worker.run(), values(path)) == (0, {1: 2})
    assert "purged" in reasons(worker)["1-1.csv"]


def test_the_floor_is_just_above_what_was_really_purged(start, land, path, clock):
    worker = start(input_retention="1d")
    land(0, key=1)
    worker.run()
    clock.now += 10 * DAY
    worker.log.compact()

    land(9.999, key=2)
    land(10, key=3)
    start(input_retention="30d").run()

    assert set(values(path)) == {1, 2}


def test_a_file_from_the_future_lifts_no_limit(start, land, path):
    worker = start(input_retention="1d", max_file_age="1h")
    land(-30, key=1)
    worker.run()
    worker.log.compact()

    land(0, key=2)
    start().run()

    assert set(values(path)) == {1, 2}


def test_a_batch_that_is_not_committed_is_never_purged(start, land, path, clock):
    worker = start(input_retention="1d")
    land(0, key=1)
    worker.poll()
    clock.now += 5 * DAY

    assert worker.log.compact() == 0
    start().run()

    assert values(path) == {1: 1}


def test_a_crash_after_logging_loads_the_same_files_once(start, land, path):
    land(1, key=1)
    start().poll()
    land(2, key=1, value=2)  # It is older, but it came after the batch was logged.

    worker = start()
    worker.run()

    assert (values(path), worker.totals) == (
        {1: 2},
        {"files_loaded": 2, "inserted": 1, "updated": 1},
    )


def test_a_poller_that_stalls_through_a_compaction_loses_no_file(start, land, path, monkeypatch):
    stalled = start()
    land(2, key=1)
    append = stalled.log.append

    def overtaken(files, mode):
        file = land(3, key=2)
        hidden = (file.parent / "1-1.csv").rename(file.parent / ".hidden")
        rival = start()
        rival.run()
        rival.log.compact()
        hidden.rename(file.parent / "1-1.csv")
        return append(files, mode)

    with monkeypatch.context() as patched:
        patched.setattr(stalled.log, "append", overtaken)
        assert stalled.poll() == 0
    stalled.run()

    assert set(values(path)) == {1, 2}


def test_of_two_compactions_one_counts(start, land, monkeypatch):
    worker = start(input_retention="1d")
    land(0, key=1)
    worker.run()
    slow = start().log
    slow.catch_up()
    monkeypatch.setattr(slow, "catch_up", lambda: None)
    worker.log.compact()

    assert slow.compact() == 0
    assert start().fates == {"1-1.csv": "loaded"}


def test_the_log_stays_level_and_outcomes_outlive_their_journal(start, land, path, clock):
    worker = start(input_retention="5d", log_compact_interval=3)
    compactions = 0
    for key in range(30):
        clock.now += DAY
        land(0, key)
        worker.run()
        for log in due_seen_logs(worker.view):
            log.compact()
            compactions += 1

    assert compactions == 10
    assert start().fates == {f"{key}-1.csv": "loaded" for key in range(24, 30)}
    age(path, DAY)
    Table.open(path).vacuum("1h")
    stored = [file for file in (path / "_headrace" / "landing").rglob("*") if file.is_file()]
    assert len(stored) <= 5
