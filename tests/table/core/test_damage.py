"""Flipped bits and zeroed pages, in every kind of stored and cached file."""

import os
import random
import re
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace import Table
from support.files import data_files
from support.landing import Landing, load
from support.tables import counts, rows

PAGE = 4096
LARGE = 140_000  # Enough for a stored index run, and a file of several row groups.
KINDS = {
    "large data file": r"p=a/shard.*\.parquet",
    "small data file": r"p=b/shard.*\.parquet",
    "deletion vector": r"deletion_vector_.*",
    "commit": r"_delta_log/\d+\.json",
    "checkpoint": r"_delta_log/.*\.checkpoint\.parquet",
    "last checkpoint": r"_delta_log/_last_checkpoint",
    "first definition": r"_headrace/table\.json",
    "definition": r"_headrace/definitions/.*",
    "state": r"_headrace/state/.*",
    "tombstones": r"_headrace/tombstones/.*",
    "idempotency keys": r"_headrace/idempotency/.*",
    "rejects": r"_headrace/(rejects|misfits|misfit_fates)/.*",
    "folder": r"_headrace/landing/\w+/folder\.json",
    "seen batch": r"_headrace/landing/\w+/\d+\.json",
    "seen compaction": r"_headrace/landing/\w+/compaction.*",
    "outcomes": r"_headrace/landing/\w+/outcomes/.*",
    "subscription": r"_headrace/subscriptions/.*",
    "vacuum marker": r"_headrace/vacuum\.json",
    "index run": r"index/\w+/shard0/.*",
    "index marker": r"index/\w+/location",
}
# Nothing that a write or a read returns depends on these.
HINTS = {"last checkpoint", "vacuum marker", "index marker"}


def damage(file, chance):
    """Flip a bit or zero a page, in place. Headers and footers are small, so they get a share."""
    content = bytearray(file.read_bytes())
    at = chance.randrange(len(content))
    at = chance.choice([at, at, at % 64, len(content) - 1 - at % min(len(content), 1500)])
    page = slice(at // PAGE * PAGE, at // PAGE * PAGE + PAGE)
    if chance.random() < 0.25 and any(content[page]):
        content[page] = bytes(len(content[page]))
    else:
        content[at] ^= 1 << chance.randrange(8)
    with file.open("r+b") as opened:
        opened.write(content)


def large_rows(count=LARGE):
    values = np.random.default_rng(0).integers(0, 2**40, count)
    return pa.table({"id": range(count), "n": [1] * count, "p": ["a"] * count, "v": values})


def stored_runs():
    return list(Path(os.environ["HEADRACE_CACHE_DIR"]).rglob("*.run"))


class Lake:
    """A table that has every kind of file, and can be put back as it was."""

    def __init__(self, folder, monkeypatch):
        self.live, self._saved = folder / "live", folder / "saved"
        self.path, self.cache, self.landing = self.live / "t", self.live / "cache", folder / "in"
        monkeypatch.setenv("HEADRACE_CACHE_DIR", str(self.cache))
        options = {"settle_time": 0}
        table = Table.create(self.path, "id", sequence="n", partition_by="p", options=options)
        table.upsert(large_rows())
        load(self.landing, self.path, {"1.csv": "id,n,p,v\n1,2,b,1\n"}).log.compact()
        table.compact()
        table.vacuum()
        load(self.landing, self.path, {"2.csv": "id,n,p,v\n2,2,b,2\n"})
        table.upsert(rows([1, 2], n=2, p="b", v=0))  # Loading a file again would undo this.
        table.delete(rows(range(10, 3000, 3), n=5))
        table.upsert(rows([3], n=2, p="b", v=3), idempotency_key="once")
        table.upsert(rows([4, 5], n=2, p="b", v="bad"), on_bad_rows="reject")
        table.upsert(rows([3, 4], n=2, p="b", v=4))
        headrace.subscribe(self.path, name="reader", since=table.version).close()
        table.vacuum(0, force=True)
        for unused in sorted(self.path.glob("_headrace/state/*"))[:-1]:
            unused.unlink()
        shutil.copytree(self.live, self._saved)

    def put_back(self):
        shutil.rmtree(self.live)
        shutil.copytree(self._saved, self.live)

    def files(self, kind):
        return sorted(
            file
            for root in (self.path, self.cache)
            for file in root.rglob("*")
            if file.is_file() and re.fullmatch(KINDS[kind], str(file.relative_to(root)))
        )

    def use(self):
        """Yield what a user sees, one step at a time."""
        table = Table.open(self.path)
        yield table.get({"id": LARGE - 1})
        with headrace.subscribe(self.path, name="reader") as batches:
            yield [batch.rows.to_pylist() for batch in batches]
        worker = Landing(self.landing, self.path)
        yield worker.run(), worker.rejects
        yield table.upsert(rows([3], n=2, p="b", v=3), idempotency_key="once").repeated
        yield counts(table.patch(rows(range(0, LARGE, 97), n=3)))
        yield table.to_arrow().sort_by("id")


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        made = Lake(tmp_path_factory.mktemp("lake"), monkeypatch)
        made.expected = list(made.use())
    return made


@pytest.mark.xdist_group("damage")
@pytest.mark.parametrize("kind", KINDS)
def test_damage_never_gives_wrong_rows_without_an_error(lake, kind, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(lake.cache))
    chance, noticed = random.Random(kind), 0
    for _ in range(rounds := int(os.environ.get("DAMAGE_ROUNDS", 5))):
        lake.put_back()
        damage(file := chance.choice(lake.files(kind)), chance)

        try:
            problems = Table.open(lake.path).verify().problems
        except headrace.CorruptTable as error:
            problems = [str(error)]
        assert all(file.name in problem for problem in problems)
        noticed += bool(problems)

        try:
            for seen, expected in zip(lake.use(), lake.expected, strict=True):
                assert seen == expected
        except headrace.CorruptTable as error:
            failure = str(error)
            assert (file.name in failure, bool(problems)) == (True, True)
            assert not kind.startswith("index")
    # Some bytes say nothing, and some files are needed only by earlier versions.
    assert kind in HINTS or noticed >= (1 if kind == "deletion vector" else rounds * 0.6)


def test_no_flipped_bit_in_a_small_data_file_is_passed_over(path):
    table = Table.create(path, key="id")
    table.upsert(rows(range(5), v="text"))
    (file,) = data_files(path)
    sound = file.read_bytes()

    for at in range(len(sound)):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        with pytest.raises(headrace.CorruptTable, match=f"{file.name} is damaged.*backup"):
            table.to_arrow()


def test_a_flipped_bit_in_a_page_header_of_a_large_file_is_found_by_any_read(path):
    table = Table.create(path, key="id")
    table.upsert(large_rows(300_000))
    (file,) = data_files(path)
    sound, header = (
        file.read_bytes(),
        pq.read_metadata(file).row_group(1).column(3).data_page_offset,
    )

    for at in range(header, header + 24):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 2]) + sound[at + 1 :])
        for read in (
            lambda: table.get({"id": 70_000}),
            lambda: table.patch(rows(range(0, LARGE, 50), n=2)),
            table.to_arrow,
        ):
            with pytest.raises(headrace.CorruptTable, match=file.name):
                read()
    assert table.get({"id": 250_000})["n"] == 1  # Only the blocks that are read are checked.


def test_other_readers_can_check_the_pages(path):
    Table.create(path, key="id").upsert(large_rows(1000))
    (file,) = data_files(path)
    content = bytearray(file.read_bytes())
    content[pq.read_metadata(file).row_group(0).column(3).data_page_offset + 500] ^= 1
    file.write_bytes(content)

    with pytest.raises(OSError, match="CRC"):
        pq.read_table(file, page_checksum_verification=True)


@pytest.mark.parametrize("is_open", [False, True], ids=["restarted", "open"])
def test_a_damaged_index_run_is_rebuilt(path, is_open):
    table, chance = Table.create(path, key="id", sequence="n"), random.Random(1)
    table.upsert(everything := large_rows())

    for _ in range(3):
        (run,) = stored_runs()
        with run.open("r+b") as opened:
            opened.seek(chance.randrange(run.stat().st_size // PAGE) * PAGE)
            opened.write(bytes(PAGE))
        table = table if is_open else Table.open(path)
        older = everything.set_column(1, "n", pa.array([0] * LARGE))
        assert counts(table.upsert(older)) == {"stale": LARGE}
    assert table.verify().ok


def test_a_merge_does_not_pass_on_damage_that_left_no_trace(path):
    table = Table.create(path, key="id")
    for start in range(0, 8 * LARGE, LARGE):
        table.upsert(pa.table({"id": range(start, start + LARGE)}))
    before = (run := stored_runs()[0]).stat()
    with run.open("r+b") as opened:
        opened.seek(10 * PAGE)
        opened.write(bytes(PAGE))
    os.utime(run, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert counts(table.upsert(pa.table({"id": range(8 * LARGE)}))) == {"updated": 8 * LARGE}


def test_an_index_run_is_checked_once_and_not_at_each_write(path, monkeypatch):
    import xxhash

    Table.create(path, key="id").upsert(large_rows())
    checked, digest = [], xxhash.xxh3_64_hexdigest
    monkeypatch.setattr(xxhash, "xxh3_64_hexdigest", lambda run: checked.append(1) or digest(run))

    table = Table.open(path)
    for key in range(3):
        table.upsert(rows([key], n=2))

    assert len(checked) == 1


def test_a_damaged_checkpoint_can_be_deleted_as_its_error_says(path):
    table = Table.create(path, key="id")
    table.upsert(rows([1]))
    table.upsert(rows([2]))
    table.compact()
    (checkpoint,) = path.glob("_delta_log/*.parquet")
    damage(checkpoint, random.Random(0))

    with pytest.raises(headrace.CorruptTable, match="delete it and run 'headrace compact'"):
        Table.open(path).to_arrow()
    checkpoint.unlink()
    Table.open(path).compact()

    assert Table.open(path).verify().ok


def test_damage_to_a_table_without_checksums_raises_no_other_error(path, released):
    released.run(
        """
        table = Table.create(sys.argv[1], "id", sequence="n")
        table.upsert([{"id": 1, "n": 1}, {"id": 2, "n": 1}])
        table.delete([{"id": 2, "n": 2}])
        table.compact()
        """,
        path,
    )
    chance = random.Random(0)
    for file in [
        *path.glob("_delta_log/*.parquet"),
        *path.glob("_headrace/state/*"),
        *data_files(path),
    ]:
        sound = file.read_bytes()
        for _ in range(25):
            damage(file, chance)
            with suppress(headrace.HeadraceError):
                assert Table.open(path).verify().files <= 2
            file.write_bytes(sound)
