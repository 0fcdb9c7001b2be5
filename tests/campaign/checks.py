"""What must hold after a campaign."""

import json
from collections import Counter

import pyarrow as pa
from deltalake import DeltaTable

import headrace
from campaign.load import KEYS, sorted_rows
from headrace import Table
from headrace.cluster.core import names
from headrace.cluster.inbox.inbox import Bookmark
from headrace.storage.storage import Storage
from headrace.table.core.documents import STATE
from headrace.table.core.keys.hashing import hash_keys
from headrace.table.core.state import TableState
from headrace.table.journals.rejects import read_rejects
from headrace.table.maintenance.vacuum import oldest_kept_version
from support.files import actions, age, data_files, live_files
from support.model import Model
from support.tables import counts, open_view


class Shard:
    """The model of one shard. It takes whatever a version's positions say has been read."""

    def __init__(self, keys, load, files):
        self._keys, self._load, self._files = keys, load, files
        self.model, self.done = Model(["id", "v", "w"]), {}
        self.applied_in = {}  # The version, for each push that has rows in this shard.
        self._unread, self._lost, self._positions = list(load.entries), set(), {}

    def catch_up(self, positions, version):
        if positions.get("inbox") != self._positions.get("inbox"):
            bookmark = Bookmark.from_position(positions["inbox"])
            for header in (header for entry, header in self._unread if bookmark.has_passed(entry)):
                name = self._load.names[header.push]
                if header.asks_after:
                    self._lost.add(header.push)
                elif header.push not in self._lost and name not in self.done:
                    self.done[name] = self._apply(*self._load.pushes[name])
                    if self.done[name]:
                        self.applied_in[name] = version
            self._unread = [(e, header) for e, header in self._unread if not bookmark.has_passed(e)]
        for source in positions.keys() - {"inbox"}:
            for place, name in self._files.items():
                if self._positions.get(source, ())[:2] <= place < positions[source][:2]:
                    assert name not in self.done, f"{name} was loaded twice."
                    self.done[name] = self._apply("upsert", self._load.files[name])
        self._positions = positions

    def _apply(self, operation, rows):
        return Counter(
            self.model.apply(operation, [row for row in rows if row["id"] in self._keys])
        )


def check_every_version(load, shard_count):
    """Return the rows at each version."""
    batches = sorted(load.mirror.glob("_headrace/landing/*/0*.json"))
    files = {
        (int(batch.stem), number): file[0]
        for batch in batches
        for number, file in enumerate(json.loads(batch.read_text())["files"])
    }
    of_key = hash_keys(pa.table({"id": range(KEYS)})).shards(shard_count)
    shards = [
        Shard({k for k in range(KEYS) if of_key[k] == n}, load, files) for n in range(shard_count)
    ]
    (load.mirror / "_delta_log" / "_last_checkpoint").unlink(missing_ok=True)
    history, latest = [], Table.open(load.path).version
    for version in range(oldest_kept_version(open_view(load.path)), latest + 1):
        load.read(version)
    reader = DeltaTable(load.mirror, version=0)
    for version in range(latest + 1):
        for txn in actions(load.mirror, version, "txn"):
            if txn["appId"] != STATE.application:
                continue
            state = TableState.read(Storage(load.mirror), txn["version"])
            for number, shard in enumerate(shards):
                shard.catch_up(state.shard(number).positions, version)
        history.append({key: row for shard in shards for key, row in shard.model.rows.items()})
        reader.load_as_version(version)
        expected = [row for _, row in sorted(history[-1].items())]
        assert sorted_rows(reader) == expected, f"Version {version} is wrong."
        assert load.readings.get(version, expected) == expected, f"Version {version} was wrong."

    owed = load.results.keys() | load.files.keys()
    assert owed | load.given_up == load.pushes.keys() | load.files.keys()
    assert all(shard.done.keys() >= owed for shard in shards), "Some input is not applied."
    for name in load.given_up:
        assert not all(name in shard.done for shard in shards), f"{name}'s receipt lies."
    for key, result in load.results.items():
        assert counts(result) == sum((shard.done[key] for shard in shards), Counter()), (
            f"{key}'s receipt lies."
        )
        applied_in = max(shard.applied_in.get(key, 0) for shard in shards)
        assert result.version >= applied_in, f"{key}'s receipt names a version that lacks it."
    store = open_view(load.path)
    kept = sorted(found.reject.origin for found in read_rejects(store.storage, store.state, 0))
    assert kept == sorted(load.files), "A bad row is not kept exactly once."
    return history


def count_maintenance(load):
    """Faults prove little about work that never ran."""
    done = Counter((load.folder / "maintained").read_text().split())
    commits = (path.read_bytes() for path in load.mirror.glob("_delta_log/*.json"))
    return {
        "compactions": done[names.COMPACT],
        "checkpoints": done[names.CHECKPOINT],
        "vacuums": done[names.VACUUM],
        "refreshes": done[names.REFRESH],
        "moves": sum(b'"MOVE SHARD"' in commit for commit in commits),
    }


def check_the_feed(load, history):
    """Return the number of syncpoints."""
    replica, met = {}, []
    for output in sorted(load.folder.glob("changes-*.jsonl")):
        for event in map(json.loads, output.read_text().split("\n")[:-1]):
            if event["kind"] == "syncpoint":
                met += event["versions"].values()
                assert replica == history[met[-1]], f"The feed is wrong at version {met[-1]}."
            elif event["kind"] == "delete":
                replica.pop(event["row"]["id"], None)
            elif event["kind"] in ("insert", "update_postimage"):
                replica[event["row"]["id"]] = event["row"]
    assert replica == history[-1], "The feed has not caught up."
    assert met, "The feed has no syncpoint."
    return len(met)


def check_no_leaks(load, redis):
    """A declared table keeps its own few keys, and the broker its queues. All else must expire."""
    lasting = {key for key in redis.scan_iter() if not -1 < redis.ttl(key) <= 7 * 86_400}
    lasting = set(filter(redis.exists, lasting))
    own = [
        f"headrace:{kind}:t"
        for kind in ("table", "routing", "schema", "figures", "fills", "inbox", "inbox-notes")
    ]
    brokers = ("_kombu.binding", "headrace.group.", "headrace.maintenance", "unacked")
    leaked = {
        key
        for key in lasting - {"headrace:tables", *own}
        if not key.startswith(brokers) and "pidbox" not in key
    }
    assert leaked == set(), f"Redis keeps {leaked}."
    assert int(redis.hget("headrace:inbox-notes:t", "bytes") or 0) == 0

    headrace.unsubscribe(load.path, "s")
    age(load.path, 7200)
    table = Table.open(load.path)
    table.vacuum(0, force=True)
    table.vacuum(0, force=True)
    assert data_files(load.path) == live_files(load.path), "Data files are left."
    store = open_view(load.path)
    vectors = {file.vector.path for file in store.snapshot.files.values() if file.vector}
    segments = {segment.path for journal in store.state.journals.values() for segment in journal}
    found = [*load.path.glob("deletion_vector_*"), *load.path.glob("_headrace/**/*.parquet")]
    left = {str(file.relative_to(load.path)) for file in found} - vectors - segments
    assert len(left) <= 1, f"Beside the seen log's compaction, {left} are left."
    assert [*load.path.glob("_headrace/staging/*"), *load.path.glob("_headrace/moves/*")] == []
    assert len(list(load.path.glob("_headrace/state/*"))) == 1
    assert table.verify().problems == ()
