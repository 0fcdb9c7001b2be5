"""The faults that fire inside a worker, a reader or beat, where `planted` has put them."""

import time
from pathlib import Path

from campaign.faults.kinds import fault
from headrace import Table
from headrace.delta.actions import commit_info
from headrace.delta.log.listing import commit_path
from headrace.delta.log.log import Log
from headrace.storage.storage import Storage

# With their weights. They strike beside the other faults, at their own pace.
ORDERS = {
    "fail a write": 5,
    "fail a read": 5,
    "fail a listing": 4,
    "fail a sync": 5,
    "fail a delete": 1,
    "lose a commit's reply": 5,
    "lose another reply": 4,
    "die after a commit": 0.3,
    "drop a task": 4,
    "duplicate a task": 4,
}


def order(scene, name):
    """The call that fires it deletes the file."""
    (file := scene.cluster.site.control / "orders" / name).touch()
    scene.load.wait(lambda: not file.exists(), f"a chance to {name}", 0.03)


@fault("resume a stalled writer after log cleanup", 0.5)
def stall(scene):
    order(scene, "stall")
    control, path, wait = scene.cluster.site.control, scene.cluster.url("plain"), scene.load.wait
    wait((marker := control / "stalled").exists, "a writer to stall")
    commit, log = marker.read_text(), Log(storage := Storage(path))

    def has_committed():
        log.catch_up()
        return log.commit([commit_info("WRITE", time.time_ns() // 10**6)])

    # Cleanup needs a later checkpoint, and spares the newest 50 versions.
    for commits in (2, 52):
        for _ in range(commits):
            wait(has_committed, "a commit", 0)
        Table.open(path).compact()

    def is_cleaned():
        Table.open(path).vacuum(0, force=True)
        return storage.etag(commit) is None

    wait(is_cleaned, "the log to be cleaned")
    marker.unlink()

    def has_gone_on():
        following = commit_path(int(Path(commit).stem) + 1)
        is_forked = storage.etag(commit) and storage.etag(following)
        assert not is_forked, "The log has forked, as a writer builds on a name that was cleaned."
        return number in producer.results

    number = len((producer := scene.load.producers["plain"]).pushes) + 4 | 1
    wait(has_gone_on, "a push")
