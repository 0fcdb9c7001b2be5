import os
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from headrace import Table
from headrace.table.core.layout import ShardPartition
from support.files import data_files
from support.tables import counts, rows

ROWS = 120_000


@pytest.fixture
def table(path):
    table = Table.create(path, key="id", sequence="n")
    table.upsert(pa.table({"id": range(ROWS), "n": [1] * ROWS}))
    table.delete(rows(range(0, ROWS, 100), n=2))
    return table


def flip_a_byte(file, at):
    with file.open("r+b") as opened:
        opened.seek(at)
        byte = opened.read(1)[0]
        opened.seek(at)
        opened.write(bytes([byte ^ 0xFF]))


def test_a_sound_table_has_no_problems(table):
    found = table.verify()

    assert (bool(found), found.version, found.files, found.rows) == (True, 1, 1, ROWS - 1200)


DAMAGE = {
    "is missing": lambda path: data_files(path).pop().unlink(),
    "bytes where the log says": lambda path: data_files(path).pop().write_bytes(b"short"),
    "checksum": lambda path: flip_a_byte(next(path.glob("deletion_vector_*")), 100),
    "tombstones": lambda path: next(path.glob("_headrace/tombstones/*")).write_bytes(b""),
    "state under _headrace/ is missing": lambda path: max(path.glob("_headrace/state/*")).unlink(),
    "1 rows repeat": lambda path: write_deltalake(
        path, pa.table({"id": [1], "n": [1]}), mode="append"
    ),
    "null key": lambda path: write_deltalake(
        path, pa.table({"id": [None, -1], "n": [1, 1]}), mode="append"
    ),
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_damage_is_named_and_repair_does_not_claim_to_mend_it(path, table, problem):
    DAMAGE[problem](path)

    found = table.verify(repair=True)

    assert [problem in line for line in found.problems] == [True]
    assert (found.ok, found.repaired) == (False, ())


@pytest.mark.parametrize(
    "part", [0.1, 0.4, 0.55, 0.7, 0.9], ids=["high", "low", "file", "row", "sequence"]
)
def test_a_wrong_index_is_found_and_rebuilt_even_for_a_writer_that_has_it_open(path, table, part):
    (run,) = Path(os.environ["HEADRACE_CACHE_DIR"]).rglob("*.run")
    flip_a_byte(run, int(run.stat().st_size * part))
    checker = Table.open(path)

    (problem,) = checker.verify().problems
    assert "key index" in problem
    assert checker.verify(repair=True).repaired == (problem,)

    everything = pa.table({"id": range(ROWS), "n": [3] * ROWS})
    assert counts(table.upsert(everything)) == {"updated": ROWS - 1200, "inserted": 1200}


def test_a_fill_count_that_is_too_low_is_found_and_recounted(table):
    table.upsert(rows([-1], n=1))
    table._standalone.fills.update(
        [ShardPartition(0, ())], lambda _, fill: fill.counts.update({0: 5})
    )

    assert "is counted at 5 keys" in table.verify().problems[0]
    assert table.verify(repair=True).ok
