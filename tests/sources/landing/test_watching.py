"""Polls that the watcher asks for, and how much of a folder they look at."""

import os
import shutil
import threading
import time

import pytest

from headrace import Table
from headrace.sources.landing.polling import lister, mounts
from headrace.sources.landing.polling.poller import Poller
from headrace.sources.landing.polling.watcher import FolderSubscription, FolderWatcher
from headrace.sources.landing.reports import queue_again
from headrace.storage.storage import AFTER_LISTING
from support.files import drop
from support.landing import Landing
from support.processes import wait_until
from support.readers import values
from support.tables import open_view, rows


class Watched:
    """A table's folder, which counts as large, with a poller that is told of its changes."""

    def __init__(self, landing, path, subscribe):
        Table.create(path, key="id", options={"settle_time": 0, "max_poll_interval": "1h"})
        self.worker, self.woken, self.listings = Landing(landing, path), threading.Event(), []
        self.poller = Poller([self.worker.folder], lambda at: subscribe(at, self.woken.set))
        AFTER_LISTING.enable(lambda storage, name: name or self.listings.append(storage))

    def run(self):
        self.woken.clear()
        self.poller.poll()
        self.worker.loader.load()

    def settle(self):
        """Poll until the folder is watched, and has nothing left to do."""
        wait_until(lambda: self.run() or self.poller.rest_seconds() > 3000)
        self.listings.clear()

    def run_when_woken_until(self, condition):
        while not condition():
            assert self.woken.wait(60)
            self.run()


@pytest.fixture(autouse=True)
def mounted(monkeypatch, tmp_path_factory):
    """The list of mounts, which has one disk. Every folder counts as large."""
    monkeypatch.setattr(lister, "_SMALL_FILES_MAX", -1)
    monkeypatch.setattr(mounts, "_MOUNTS", listed := tmp_path_factory.mktemp("proc") / "mounts")
    listed.write_text("/dev/a / ext4 rw 0 0\n")
    return listed


def deaf(location, wake):
    """Return a subscription that seems to be watched, and is told nothing."""
    subscription = FolderSubscription(location, wake)
    if os.path.isdir(location):
        subscription.begin((os.stat(location).st_dev, os.stat(location).st_ino))
    return subscription


def test_a_watched_folder_is_not_listed_to_find_what_has_changed(landing, path):
    drop(landing, "day=1/a.jsonl", rows([1], v="first"))
    watched = Watched(landing, path, FolderWatcher().subscribe)
    watched.settle()

    drop(landing, "day=1/b.jsonl", rows([2], v="new"))
    drop(landing, "day=1/_hidden.jsonl", rows([3], v="hidden"))
    (landing / "day=1" / "a.jsonl").write_text('{"id": 1, "v": "rewritten"}\n')
    watched.run_when_woken_until(lambda: values(path) == {1: "rewritten", 2: "new"})
    assert watched.listings == []

    drop(landing.parent / "elsewhere", "c.jsonl", rows([4], v="moved in"))
    (landing.parent / "elsewhere").rename(landing / "day=2")
    watched.run_when_woken_until(lambda: 4 in values(path))

    Table.open(path).delete(rows([2]))
    watched.settle()
    queue_again(open_view(path), "day=1/b.jsonl")
    watched.run_when_woken_until(lambda: 2 in values(path))


def test_a_folder_that_is_deleted_and_made_again_is_watched_again(landing, path):
    drop(landing, "a.jsonl", rows([1], v=1))
    watched = Watched(landing, path, FolderWatcher().subscribe)
    watched.settle()

    shutil.rmtree(landing)
    drop(landing, "b.jsonl", rows([2], v=2))
    watched.run_when_woken_until(lambda: 2 in values(path))
    watched.settle()
    drop(landing, "c.jsonl", rows([3], v=3))

    watched.run_when_woken_until(lambda: 3 in values(path))


def test_a_folder_whose_files_come_unannounced_is_listed_whole_and_often(
    landing, path, monkeypatch
):
    watched = Watched(landing, path, deaf)
    watched.settle()
    drop(landing, "a.jsonl", rows([1], v=1))
    watched.run()
    assert watched.worker.fates == {}

    with monkeypatch.context() as patched:  # The next whole listing is due.
        patched.setattr(lister, "_SMALL_FILES_MAX", 10)
        watched.run()
    monkeypatch.setattr(lister, "_ANNOUNCED_WITHIN_SECONDS", 0)
    drop(landing, "b.jsonl", rows([2], v=2))
    watched.run()
    watched.run()

    assert values(path) == {1: 1, 2: 2}
    assert watched.poller.rest_seconds() < 60


@pytest.mark.parametrize("point", ["{}", "{}/day\\0401"])
def test_another_machines_file_on_a_network_mount_is_not_overtaken(landing, path, mounted, point):
    mounted.write_text(f"{mounted.read_text()}nas:/in {point.format(landing)} nfs4 rw 0 0\n")
    subscriptions = {}
    watched = Watched(landing, path, lambda at, wake: subscriptions.setdefault(at, deaf(at, wake)))
    watched.run()

    drop(landing, "day 1/a.jsonl", rows([1], v="old"))
    drop(landing, "day 1/b.jsonl", rows([1], v="new"))
    subscriptions[str(landing)].note("day 1/b.jsonl")
    watched.run()

    assert (values(path), len(watched.worker.fates)) == ({1: "new"}, 2)
    assert watched.poller.rest_seconds() < 60


def test_a_file_that_keeps_growing_counts_as_waiting_from_its_first_sight(landing, path):
    watched, ages = Watched(landing, path, FolderWatcher().subscribe), []
    Table.open(path).alter(options={"settle_time": "1h"})
    for count in range(1, 4):
        before = time.monotonic()
        drop(landing, "a.jsonl", rows(range(count), v=1))
        watched.run()
        ages.append((watched.poller.health.unlogged_seconds, time.monotonic() - before))

    assert all(age > round_seconds for age, round_seconds in ages[1:])
    Table.open(path).alter(options={"settle_time": 0})
    watched.run()
    assert (watched.poller.health.unlogged_seconds, len(values(path))) == (None, 3)


def test_a_file_of_which_every_row_is_a_reject_counts_as_rejected(landing, path, caplog):
    drop(landing, "a.csv", "id,v\n1,a\n,b\n")
    drop(landing, "b.csv", "id,v\n,x\n,y\n")
    watched = Watched(landing, path, FolderWatcher().subscribe)

    watched.settle()

    assert watched.poller.health.rejected_files == 1
    assert "b.csv: All of its rows are rejects." in caplog.text


def test_a_rejected_file_and_a_missing_column_are_logged_once_and_counted(landing, path, caplog):
    drop(landing, "a.csv", "id,v\n1,a\n")
    watched = Watched(landing, path, FolderWatcher().subscribe)
    watched.settle()
    health = watched.poller.health

    bad = drop(landing, "b.csv", "other\n1\n")
    drop(landing, "c.csv", "id\n2\n")
    watched.run_when_woken_until(lambda: health.rejected_files and health.missing_columns)
    watched.run()

    assert (health.rejected_files, health.missing_columns) == (1, ["v"])
    assert (caplog.text.count("rejected: b.csv"), caplog.text.count("the columns v")) == (1, 1)
    bad.unlink()
    watched.run_when_woken_until(lambda: not health.rejected_files)
