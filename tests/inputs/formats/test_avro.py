"""The decoder of Avro's values, against what fastavro writes."""

import json
import random

import pyarrow as pa
import pytest

from headrace.inputs.formats.avro.decoding import ELEMENTS_MAX, decode_values
from headrace.inputs.formats.avro.schemas import UnusableSchema, parse_schema
from headrace.inputs.values.json_values import to_python
from support.avro import encoder, record

POINT = record("geo.Point", x="float", tags={"type": "array", "items": ["null", "string"]})
SCHEMA = record(
    id="long",
    small=["int", "null"],
    text=["null", "string"],
    raw="bytes",
    flag="boolean",
    mood={"type": "enum", "name": "Mood", "symbols": ["good", "bad"]},
    code={"type": "fixed", "name": "Code", "size": 2},
    vector={"type": "array", "items": "double"},
    first=["null", POINT],
    more={"type": "array", "items": "geo.Point"},
    moods={"type": "map", "values": "Mood"},
    either=["null", "long", "string"],
)


def make(chance):
    def some(item):
        return [item() for _ in range(chance.choice([0, 1, 2, 9]))]

    def text():
        return chance.choice([None, "", "ü😀", "x" * 300])

    def point():
        return {"x": chance.randrange(99) / 4, "tags": some(text)}

    return {
        "id": chance.choice([0, -1, 2**63 - 1, -(2**63), chance.getrandbits(40)]),
        "small": chance.choice([None, 63, 64, -(2**31)]),
        "text": text(),
        "raw": chance.randbytes(chance.randrange(4)),
        "flag": chance.random() < 0.5,
        "mood": chance.choice(["good", "bad"]),
        "code": chance.randbytes(2),
        "vector": some(chance.random),
        "first": chance.choice([None, point()]),
        "more": some(point),
        "moods": dict.fromkeys(some(lambda: str(chance.random())), "bad"),
        "either": chance.choice([None, 7, "seven"]),
    }


def decode(contents, schema=SCHEMA):
    array = pa.array([b"before", *contents], pa.large_binary())[1:]
    values, rows = decode_values(array, parse_schema(json.dumps(schema)))
    values.validate(full=True)
    return dict(zip(rows.tolist(), to_python(values), strict=True))


@pytest.mark.parametrize("count", [0, 1, 3, 300])
def test_every_type_is_read_as_it_was_written(count):
    records = [make(random.Random(seed)) for seed in range(count)]

    assert decode(map(encoder(SCHEMA), records)) == dict(enumerate(records))


@pytest.mark.parametrize("seed", range(10))
def test_a_damaged_value_never_changes_another_and_one_of_a_wrong_length_is_found(seed):
    chance, encode = random.Random(seed), encoder(SCHEMA)
    records = [make(chance) for _ in range(200)]
    contents = list(map(encode, records))
    for row in range(0, 200, 4):
        at = chance.randrange(len(whole := contents[row]))
        junk = chance.choice([chance.randbytes(1), b"\xff" * 12, b"\xfe\xff\xff\xff\x0f"])
        damages = [whole[:at], whole + b"\0", whole[:at] + junk + whole[at + 1 :]]
        contents[row] = damages[row // 4 % 3]

    found = decode(contents)

    assert all(found[row] == records[row] for row in range(200) if row % 4)
    assert not any(row in found for row in range(0, 200, 4) if row // 4 % 3 < 2)


def test_a_list_may_come_in_blocks_that_say_their_sizes():
    schema = {"type": "array", "items": "int"}

    assert decode([bytes([3, 4, 2, 4, 2, 6, 0]), b"\0"], schema) == {0: [1, 2, 3], 1: []}


def test_a_list_past_the_limit_is_refused_unless_it_is_of_floats():
    for kind, is_read in (("boolean", False), ("float", True)):
        schema = {"type": "array", "items": kind}
        assert bool(decode([encoder(schema)([True] * (ELEMENTS_MAX + 1))], schema)) == is_read


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (json.dumps(record("Node", next=["null", "Node"])), "recursive"),
        (json.dumps(record(a="Unknown")), "not valid"),
        ('{"type": "record", "name": 7}', "not valid"),
        ("{", "not valid"),
    ],
)
def test_a_schema_that_no_table_could_hold_is_refused(text, why):
    with pytest.raises(UnusableSchema, match=why):
        parse_schema(text)
