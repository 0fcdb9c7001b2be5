"""Once the load has ended, the cluster must finish its work and leave nothing over."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import headrace
from campaign.judge.inputs import has_passed
from campaign.load.landing import files_loaded
from campaign.site.redis import client_of
from campaign.tables import MIRRORED, TOPIC
from headrace import Table
from headrace.cluster.core import names
from headrace.sources.landing.seen_log import SOURCES, SeenLog
from headrace.table.core.subscriptions import subscription_status
from support.files import age, live_files
from support.tables import open_view

_LASTING = ("table", "routing", "schema", "figures", "fills", "inbox", "inbox-notes")
_BROKERS = ("_kombu.binding", "headrace.group.", "headrace.maintenance", "unacked")


def _files_left(view, files):
    totals = view.state.totals
    logs = [SeenLog(view, source) for source in totals if source.startswith(f"{SOURCES}/")]
    for log in logs:
        log.catch_up()
    # Only the first shard counts files.
    return [max(0, len(files) - files_loaded(view)) + sum(log.waiting for log in logs)]


def _outstanding(cluster, load):
    """Return, by name, all that a drained cluster would not have."""
    if not (status := cluster.status()):
        return {"Redis": "unreachable"}
    served = {table["name"]: table for table in status["tables"]}
    found = {"migration": status["migration"]["state"] == "running" and status["migration"]}
    for name in cluster.specs:
        table = served.get(name, {"backlog_pushes": "not served", "failures": []})
        found[name] = table["backlog_pushes"] or table["failures"]
        options = load.watch.look(name, lambda view: view.options)
        for option in ("compact_min_files", "checkpoint_interval", "patch_cache"):
            wanted = cluster.options[name].get(option)
            found[f"{name}'s {option}"] = wanted not in (None, getattr(options, option, None))
    for name, uploader in load.uploaders.items():
        left = load.watch.look(name, lambda view, files=uploader.files: _files_left(view, files))
        found[f"files of {name}"] = left != [0] and str(left)
    if load.topic:
        ends = tuple(map(len, load.topic.messages()))
        positions = (load.watch.positions(TOPIC) or {}).get(f"kafka:{TOPIC}", [()])
        found["messages"] = [at for at in positions if at[3:] != ends]
    if load.database:
        last = load.database.changes()[-1]
        positions = (load.watch.positions(MIRRORED) or {}).get("postgres", [(0,) * 5])
        found["changes"] = [at for at in positions if not has_passed(at, last)]
    return {name: left for name, left in found.items() if left}


def maintenance_done(cluster):
    """Faults prove little about work that never ran."""
    (notes := cluster.site.control / "maintained").touch()
    done = Counter(notes.read_text().split())
    tasks = {"compactions": names.COMPACT, "checkpoints": names.CHECKPOINT}
    tasks |= {"vacuums": names.VACUUM, "refreshes": names.REFRESH}
    if "large" in cluster.specs:
        tasks["compactions of the large table"] = f"{names.COMPACT}:large"
    return {name: done[task] for name, task in tasks.items()}


def _has_large_run(cluster):
    runs = (run for host in cluster.workers for run in host.disk.path.glob(".headrace/**/*.run"))
    with suppress(FileNotFoundError):
        return any(run.stat().st_size > 1 << 20 for run in runs)


def drain(cluster, load):
    """Stop the load, let the cluster finish, and stop that too."""
    load.wait(lambda: min(maintenance_done(cluster).values()), "each kind of maintenance")
    load.wait(lambda: load.has_moved, "a shard to move")
    if "large" in cluster.specs:
        load.wait(lambda: _has_large_run(cluster), "a large run of the index to be stored")
    operator = cluster.parts["operator"]
    load.wait(lambda: not operator.processes(), "the last reshard")
    cluster.run("operator", "reshard", cluster.url("plain"), "--shards", 5, restarts=False)
    load.wait(lambda: operator.status is not None, "a reshard")
    assert operator.status == 0, "A reshard has failed without a fault."
    load.finish()
    load.wait(lambda: not _outstanding(cluster, load), lambda: _outstanding(cluster, load), 1)
    for host in cluster.serving:
        host.stop()
    for name in (name for name, spec in cluster.specs.items() if spec.is_followed):

        def has_caught_up(name=name):
            status = load.watch.look(name, subscription_status)
            return status and status[0]["lag_versions"] == 0

        load.wait(has_caught_up, f"the feed of {name}", 0.5)
    cluster.parts["subscriber"].retire()
    for name in cluster.specs:
        load.watch.read(name)


def check_no_leaks(cluster):
    """A declared table keeps its own few keys, and the broker its queues. All else must expire."""
    redis, tables = client_of(cluster.redis.master), [*cluster.specs, "extra"]
    lasting = {key for key in redis.scan_iter() if not -1 < redis.ttl(key) <= 8 * 86_400}
    lasting -= {"headrace:tables", *(f"headrace:{kind}:{t}" for kind in _LASTING for t in tables)}
    leaked = [k for k in lasting if not k.startswith(_BROKERS) and "pidbox" not in k]
    assert not any(map(redis.exists, leaked)), f"Redis keeps {leaked}."
    for name, spec in cluster.specs.items():
        assert int(redis.hget(f"headrace:inbox-notes:{name}", "bytes") or 0) == 0
        if spec.is_followed:
            headrace.unsubscribe(cluster.url(name), "s")
        if cluster.lake.is_local:  # The objects of a store cannot be made older.
            _check_no_files_are_left(Path(cluster.url(name)))
        assert Table.open(cluster.url(name)).verify().problems == ()


def _check_no_files_are_left(path):
    age(path, 3 * 3600)
    for _ in range(2):
        Table.open(path).vacuum(0, force=True)
    left = set(path.rglob("shard*.parquet")) - live_files(path)
    view = open_view(path)
    vectors = {file.vector.path for file in view.snapshot.files.values() if file.vector}
    segments = {segment.path for journal in view.state.journals.values() for segment in journal}
    found = [*path.glob("deletion_vector_*"), *path.glob("_headrace/**/*.parquet")]
    left |= {str(file.relative_to(path)) for file in found} - vectors - segments
    left |= {*path.glob("_headrace/staging/*"), *path.glob("_headrace/moves/*")}
    left = [file for file in left if "/compaction-" not in str(file)]  # That of the seen log.
    assert not left, f"{path.name} keeps {left}."
    assert len(list(path.glob("_headrace/state/*"))) == 1
