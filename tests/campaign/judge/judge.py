"""The verdict on the tables, the receipts, the slot and the feed."""

import json
from bisect import bisect_right
from collections import Counter, defaultdict
from contextlib import suppress

import polars as pl

from campaign.judge.explaining import explain
from campaign.judge.inputs import DatabaseCursor, FolderCursor, InboxCursor, TopicCursor
from campaign.judge.versions import Replay
from campaign.reading import digest
from campaign.tables import MIRRORED, TOPIC
from headrace import Table
from support.tables import counts


class Judge:
    def __init__(self, cluster, load):
        self._cluster, self._load, self.figures = cluster, load, Counter()
        self._changes = load.database and load.database.changes()
        self._messages = load.topic and load.topic.messages()
        self._entries = {name: dict(each.entries) for name, each in load.producers.items()}
        for line in (cluster.site.control / "entries").read_text().splitlines():
            with suppress(json.JSONDecodeError):  # A process that was killed as it wrote.
                table, entry, *facts = json.loads(line)
                self._entries[table][tuple(entry)] = tuple(facts)

    def check(self):
        replays = {name: self._check_table(spec) for name, spec in self._cluster.specs.items()}
        self._check_feed(replays)

    def _check_table(self, spec):
        load, folder = self._load, self._cluster.site.control / "kept" / spec.path
        self._cluster.lake.copy(spec.path, folder)
        lost = set()

        def cursor_for(source):
            if source == "inbox":
                return InboxCursor(load.producers[spec.name], self._entries[spec.name], lost)
            if source == "postgres":
                return DatabaseCursor(self._changes)
            if source == f"kafka:{TOPIC}":
                return TopicCursor(self._messages)
            return FolderCursor(load.uploaders[spec.name], folder, spec.mode)

        try:
            (replay := Replay(spec, folder, cursor_for)).check()
        except AssertionError as error:
            error.add_note(explain(replay, folder, self._cluster.site.control / "commits"))
            raise
        self.figures["versions"] += len(replay.digests) - replay.digests.count(None)
        self.figures["versions within a copy, which are not judged"] += replay.digests.count(None)
        for version, found in load.watch.readings[spec.name].items():
            assert replay.digests[version] in (found, None), f"Version {version} was wrong."
        whole = {name for name, cells in replay.applied.items() if len(cells) == len(replay.cells)}
        for kind, owed in self._owed(spec.name).items():
            assert whole >= set(owed), f"{spec.name} lacks the {kind} {set(owed) - whole}."
            self.figures[kind] += len(owed)
        if producer := load.producers.get(spec.name):
            self._check_receipts(producer, replay, self._entries[spec.name])
            assert whole.isdisjoint(producer.given_up), "A push that was called lost is there."
        if spec.name == MIRRORED:
            self._check_slot(replay)
        self._check_rejects(spec.name)
        return replay

    def _owed(self, table):
        owed = {}
        if producer := self._load.producers.get(table):
            owed["pushes"] = producer.results
        if uploader := self._load.uploaders.get(table):
            owed["files"] = uploader.files
        if table == MIRRORED:
            owed["changes of the database"] = [change[1:3] for change in self._changes]
        if table == TOPIC:
            places = ((n, at) for n, each in enumerate(self._messages) for at in range(len(each)))
            owed["messages"] = list(places)
        return owed

    def _check_receipts(self, producer, replay, entries):
        for number, result in producer.results.items():
            applied = replay.applied[number].values()
            expected = sum((each for _, each in applied), Counter())
            assert counts(result) == expected, (
                f"Push {number}'s receipt is not {expected}: {result}"
            )
            last = max((version for version, each in applied if each), default=0)
            assert result.version >= last, f"Push {number}'s receipt names a version that lacks it."
        eras = defaultdict(set)
        for (era, _), (push, _) in entries.items():
            eras[push].add(era)
        assert all(len(eras[push]) > 1 for push in producer.lost), "Redis had lost nothing."
        self.figures["pushes that Redis lost, as their receipts said"] += len(producer.lost)
        self.figures["pushes that failed, and may have been accepted"] += len(producer.uncertain)

    def _check_slot(self, replay):
        """A mirror heals a gap with a new copy, so the rows alone would not show one."""
        watch, ends, in_table = self._load.watch, [], [0]
        for change in self._changes:
            ends.append(change.end_lsn)
            in_table.append(
                max(in_table[-1], *(v for v, _ in replay.applied[change[1:3]].values()))
            )
        for confirmed, version in watch.slot_readings:
            if replay.digests[version] and not any(version in each for each in watch.copying):
                needed = in_table[bisect_right(ends, confirmed)]
                assert needed <= version, f"The slot was ahead of version {version} of the table."
                self.figures["readings of the slot"] += 1
        first, copies = next(n for n, each in enumerate(replay.digests) if each), set()
        for version, cells in enumerate(replay.positions):
            now = {positions["postgres"][2] for positions in cells.values() if positions}
            has_reason = version <= first or any(version in each for each in watch.copying)
            assert has_reason or now <= copies, f"Version {version} begins a needless copy."
            copies |= now

    def _check_rejects(self, table):
        kept = sorted(each.origin for each in Table.open(self._cluster.url(table)).rejects())
        uploader = self._load.uploaders.get(table)
        bad = sorted(uploader.files) if uploader and uploader.has_bad_rows else []
        assert kept == bad, f"{table} has the wrong rejects: {Counter(kept) - Counter(bad)}"

    def _check_feed(self, replays):
        specs = {self._cluster.url(n): s for n, s in self._cluster.specs.items() if s.is_followed}
        replicas = {url: {} for url in specs}

        def has_rows_of(url, version):
            rows = pl.DataFrame(list(replicas[url].values()), specs[url].schema)
            return digest(rows) == replays[specs[url].name].digests[version]

        for output in self._cluster.parts["subscriber"].outputs():
            is_past_repeats = False  # Until its first syncpoint, a restart may repeat changes.
            for event in map(json.loads, output.read_text().split("\n")[:-1]):
                if is_past_repeats and event["kind"] in ("insert", "update_preimage", "delete"):
                    old = replicas[event["table"]].get(event["row"]["id"])
                    assert old == (None if event["kind"] == "insert" else event["row"]), event
                if event["kind"] == "syncpoint":
                    is_past_repeats = True
                    self.figures["syncpoints"] += 1
                    for url, version in event["versions"].items():
                        assert has_rows_of(url, version), f"The feed is wrong at {event}."
                elif event["kind"] == "delete":
                    replicas[event["table"]].pop(event["row"]["id"], None)
                elif event["kind"] in ("insert", "update_postimage"):
                    replicas[event["table"]][event["row"]["id"]] = event["row"]
        assert all(has_rows_of(url, -1) for url in specs), "The feed has not caught up."
        assert self.figures["syncpoints"], "The feed has no syncpoint."
