"""Order is never guessed: sequences of text, and the rows of a snapshot."""

import random

import numpy as np
import pyarrow as pa
import pytest
from deltalake import write_deltalake

import headrace
from headrace import Table
from headrace.inputs.batch import Batch
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.retyping import retype
from headrace.table.write.write import Write
from support.entrances import ENTRANCES, create
from support.readers import values
from support.tables import counts, open_view, rows

ASCENDING = {
    "digits": ["9", "10"],
    "padded digits": ["0999", "10000"],
    "long digits": ["9" * 40, "1" + "0" * 40],
    "hex": ["0xf", "0x10"],
    "times of day": ["10:00:00", "10:00:00.25", "10:00:00.5"],
    "first positions": ['[null,"24"]', '["25","30"]'],
    "suffixes": ["01HV10ZZ-insert", "01HV9AZZ-del"],
    "tagged times": ["2026-03-25T10:00:00Z insert", "2026-03-25T11:00:00Z_team"],
    "basic times": ["20260325T100000.25Z-a", "20260325T100000.5Z-a"],
    "fractions": ["-2", "-1.5", "1.25", "1.5"],
    "zones": ["2026-03-01T10:00:00+02:00", "2026-03-01T09:30:00Z"],
    "fine times": ["2026-03-01 10:00:00.1234567 +02:00", "2026-03-01 09:30:00.7654321 +00:00"],
    "month names": ["25 Mar 2026 10:00", "2 Apr 2026 09:00"],
    "versions": ["v9", "v10"],
    "positions": ['["99","99"]', '["100","7"]'],
    "hex of one width": ["00000027", "0000002A", "00000030"],
}


@pytest.mark.parametrize("enter", ENTRANCES)
@pytest.mark.parametrize("ascending", ASCENDING.values(), ids=ASCENDING)
def test_text_that_is_a_number_or_a_time_is_compared_as_one(path, enter, ascending):
    create(path, sequence="n")
    records = [{"n": cell, "v": rank} for rank, cell in enumerate(ascending)]

    for record, backwards in zip(records, reversed(records), strict=True):
        enter(path, [record | {"id": 1}, backwards | {"id": 2}])
    enter(path, [r | {"id": 3} for r in records] + [r | {"id": 4} for r in reversed(records)])

    assert values(path) == dict.fromkeys([1, 2, 3, 4], len(ascending) - 1)


def test_one_keys_odd_sequence_does_not_change_the_order_of_anothers(path):
    table = Table.create(path, key="id", sequence="n")

    table.upsert(rows([1], n="1.5") + rows([1], n="1.25") + rows([2], n="x") + rows([2], n="y"))

    assert values(path, "n") == {1: "1.5", 2: "y"}


def test_a_tombstone_of_text_is_compared_as_a_number_too(path):
    table = Table.create(path, key="id", sequence="n")
    table.delete(rows([1], n="10"))

    assert counts(table.upsert(rows([1], n="9"))) == {"stale": 1}


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    "cell",
    [
        "03/04/2026",
        "0/16B3748",
        "04MAR2026:10:00:00",
        "9:30 PM",
        "4 Mar 2026 10:00 XST",
        "2026-03-04 10:00 IST",
        "1,000",
        "2 mars 2026",
        "2026-03-25 01:00:00 p. m.",
        "2026-03-25 오후 1:00",
        "AAAAAAAAB90=",
    ],
)
def test_a_sequence_whose_order_is_in_doubt_is_refused_until_it_is_declared(path, cell, is_first):
    table = Table.create(path, key="id", sequence="n")
    if not is_first:
        table.upsert(rows([2], n="a"))

    with pytest.raises(headrace.InvalidInput, match="--type n=string"):
        table.upsert(rows([1], n=cell))

    retype(open_view(path), "n", pa.string())
    table.upsert(rows([1], n=cell) + rows([3], n="9") + rows([3], n="10"))
    assert values(path, "n").items() >= {1: cell, 3: "9"}.items()


def test_bare_hex_of_several_widths_is_refused(path):
    table = Table.create(path, key="id", sequence="n")
    table.upsert(rows([1], n="ff"))

    with pytest.raises(headrace.InvalidInput, match="--type n=string"):
        table.upsert(rows([1], n="100"))


def test_a_repair_keeps_the_row_whose_text_is_the_higher_number(path):
    table = Table.create(path, key="id", sequence="n", deletion_vectors=False)
    table.upsert(rows([1], n="10"))
    write_deltalake(path, pa.table({"id": [1], "n": ["9"]}), mode="append")

    table.repair()

    assert values(path, "n") == {1: "10"}


def write(path, records):
    keys, positions, cells, kinds = zip(*records, strict=True)
    batch = Batch(
        rows=pa.table({"id": keys, "n": pa.array(positions, pa.int64()), "v": cells}),
        snapshots=np.array(kinds) == "snapshot",
        deletes=np.array(kinds) == "delete",
    )
    StandaloneWriter(open_view(path)).write(Write(batches=[batch]))


@pytest.mark.parametrize("seed", range(12))
def test_a_snapshots_rows_rank_below_later_changes_however_they_are_batched(path, seed):
    Table.create(path, key="id", sequence="n")
    chance, model, positions, records = random.Random(seed), {}, {}, []
    for cell in range(60):
        key, kind = chance.randrange(6), chance.choice(["change", "change", "snapshot", "delete"])
        position = (
            None if kind == "snapshot" and chance.random() < 0.3 else chance.randrange(cell + 3)
        )
        records.append((key, position, cell, kind))
        if position is None or position >= positions.get(key, 0):
            positions |= {} if kind == "snapshot" else {key: position}
            model[key] = None if kind == "delete" else cell

    while records:
        size = chance.choice([1, 3, 25])
        write(path, records[:size])
        del records[:size]

    assert values(path) == {key: cell for key, cell in model.items() if cell is not None}
