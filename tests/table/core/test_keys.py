import datetime as dt
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from headrace import Table
from headrace.table.core.keys.hashing import Hashes, hash_keys
from support.readers import read_deltalake
from support.tables import counts


def digest(*columns):
    hashes = hash_keys(pa.table(list(columns), names=list("abc"[: len(columns)])))
    return int(hashes.high[0]) << 64 | int(hashes.low[0])


@pytest.mark.parametrize(
    ("column", "encoding"),
    [
        (pa.array([-2]), struct.pack("<q", -2)),
        (pa.array([-2], pa.int8()), struct.pack("<q", -2)),
        (pa.array([True]), struct.pack("<q", 1)),
        (pa.array([-0.0]), bytes(8)),
        (pa.array(["é"]), struct.pack("<q", 2) + b"\xc3\xa9"),
        (pa.array([b"x", b""])[1:], bytes(8)),
        (pa.array([dt.date(1970, 1, 3)]), struct.pack("<q", 2)),
        (pa.array([dt.datetime(1970, 1, 1, 0, 0, 1, 5, dt.UTC)]), struct.pack("<q", 1_000_005)),
        (pa.array([Decimal(9), Decimal("-1.5")])[1:], (-15).to_bytes(16, "little", signed=True)),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_a_key_is_the_xxh3_of_its_documented_encoding(column, encoding):
    assert digest(column) == xxhash.xxh3_128_intdigest(encoding)
    assert digest(column, pa.array([7])) == xxhash.xxh3_128_intdigest(
        encoding + struct.pack("<q", 7)
    )


@pytest.mark.parametrize("narrow", [None, pa.int8()], ids=["as stored", "some too wide"])
def test_a_key_hashes_alike_among_few_keys_and_among_many(narrow):
    keys = pa.table({"a": range(-1000, 1000), "b": ["é" * (n % 300) for n in range(2000)]})

    many = hash_keys(keys, [narrow, None])
    few = [hash_keys(keys.slice(start, 50), [narrow, None]) for start in range(0, 2000, 50)]

    assert not many.differs_from(Hashes.concatenate(few)).any()


def test_hashes_and_shards_are_pinned():
    assert digest(pa.array([1])) == 252269280388136389310222331028446247074
    assert hash_keys(pa.table({"id": range(8)})).shards(4).tolist() == [0, 2, 1, 2, 2, 2, 2, 3]


KEYS = {
    "integer": {"a": [0, -1, 2**63 - 1]},
    "text": {"a": ["", "007", "7"]},
    "binary": {"a": [b"", b"\x00", b"\x00\x00"]},
    "date": {"a": [dt.date(1969, 12, 31), dt.date(1970, 1, 1), dt.date(9999, 12, 31)]},
    "timestamp": {"a": [dt.datetime(2026, 3, 1, 0, 0, 0, micros, dt.UTC) for micros in range(3)]},
    "decimal": {"a": [Decimal("1.10"), Decimal("1.01"), Decimal("-1.1")]},
    "composite": {"a": ["ab", "a", ""], "b": ["c", "bc", "abc"]},
}


@pytest.mark.parametrize("kind", KEYS)
def test_keys_of_each_type_stay_apart_and_are_found_again(path, kind):
    columns = KEYS[kind]
    Table.create(path, key=list(columns), shards=2).upsert(pa.table(columns | {"v": [0, 0, 0]}))
    table, key = Table.open(path), {name: column[1] for name, column in columns.items()}

    assert counts(table.upsert([key | {"v": 1}])) == {"updated": 1}
    assert table.get(key) == key | {"v": 1}
    assert sorted(read_deltalake(path)["v"].to_pylist()) == [0, 0, 1]


def test_one_instant_is_one_key_in_any_zone_or_unit(path):
    table = Table.create(path, key="at")
    table.upsert(pa.table({"at": pa.array([3600], pa.timestamp("s", "Asia/Tokyo"))}))

    assert counts(table.upsert([{"at": "1970-01-01T02:00:00+01:00"}])) == {"updated": 1}


colliding = st.lists(st.tuples(st.sampled_from([0, 1, 2, 64, 2**63, 2**64 - 1]), st.integers(0, 3)))


def as_hashes(pairs):
    return Hashes(*np.array(pairs, np.uint64).reshape(-1, 2).T)


@given(pairs=colliding, probes=colliding)
def test_hashes_that_share_their_first_word_are_still_told_apart(pairs, probes):
    _, order = as_hashes(pairs).sort()
    assert order.tolist() == sorted(range(len(pairs)), key=pairs.__getitem__)

    stored = sorted(set(pairs))
    found, positions = as_hashes(stored).find(as_hashes(probes))
    assert dict(zip(found.tolist(), positions.tolist(), strict=True)) == {
        number: stored.index(probe) for number, probe in enumerate(probes) if probe in stored
    }


@pytest.mark.parametrize(
    ("low", "high", "outliers"),
    [(0, 2**64, []), (2**63, 2**63 + 2**50, []), (0, 20_000, []), (0, 99, [2**64 - 1]), (5, 6, [])],
)
def test_a_large_run_is_searched_rightly_however_its_hashes_are_spread(low, high, outliers):
    random = np.random.default_rng(0)
    words = np.sort(np.append(random.integers(low, high, 10_000, np.uint64), np.uint64(outliers)))
    stored = Hashes(words, np.arange(len(words), dtype=np.uint64))
    wanted = np.unique([0, len(words) - 1, *random.choice(len(words), 200)])
    strangers = np.append(random.integers(0, 2**64, 100, np.uint64), np.uint64([0, 2**64 - 1]))
    absent = Hashes(strangers, np.full(len(strangers), 2**40, np.uint64))
    probes, _ = Hashes.concatenate([stored[wanted], absent]).sort()

    found, positions = stored.find(probes)

    assert sorted(positions) == list(wanted)
    assert not stored[positions].differs_from(probes[found]).any()
