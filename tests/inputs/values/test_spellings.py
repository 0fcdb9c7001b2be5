"""One table, as different programs save it."""

import datetime as dt
import gzip
import io
import json
import random

import pyarrow as pa
import pytest

from headrace.delta.schema import TIMESTAMP
from headrace.errors import InvalidInput
from headrace.inputs.fit.conform import conform
from headrace.inputs.roles import Roles
from headrace.inputs.values.spellings import Locale, respell
from support.files import drop
from support.inputs import chunks_of, records_of
from support.landing import load
from support.readers import by_key, read_deltalake, values

CLEAN = "id,city,price,day,paid\n1,Köln,1234.5,2026-03-25,true\n2,Zürich,0.25,2026-04-03,false\n"
ROWS = [
    {"id": 1, "city": "Köln", "price": 1234.5, "day": dt.date(2026, 3, 25), "paid": True},
    {"id": 2, "city": "Zürich", "price": 0.25, "day": dt.date(2026, 4, 3), "paid": False},
]
GERMAN = "id;city;price;day;paid\r\n1;Köln;1.234,50;25.03.2026;yes\r\n2;Zürich;0,25;3.4.2026;no\r\n"


def dated(first, second):
    return CLEAN.replace("2026-03-25", first).replace("2026-04-03", second)


def arrow(new_writer):
    sink, table = io.BytesIO(), pa.Table.from_pylist(ROWS)
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return sink.getvalue()


SAVED = {
    "gzip.csv.gz": gzip.compress(CLEAN.encode()),
    "zstd.csv.zst": bytes(pa.compress(CLEAN.encode(), "zstd")),
    "utf-16.txt": CLEAN.replace(",", "\t").encode("utf-16"),
    "unmarked-utf-16.csv": CLEAN.encode("utf-16-be"),
    "windows.csv": GERMAN.encode("cp1252"),
    "titled.csv": "sep=;\nPrices, March;;;;\n;;;;\n" + GERMAN + ";;;;\n;\n",
    "spaced.csv": CLEAN.replace(",", ", "),
    "trailing.csv": CLEAN.replace("e\n", "e,\n"),
    "thousands.csv": CLEAN.replace("1234.5", '"1,234.50"'),
    "swiss.csv": CLEAN.replace("1234.5", "1'234.50"),
    "american.csv": dated("3/25/2026", "4/3/2026"),
    "british.csv": dated("25/03/26", "03/04/26"),
    "named.csv": dated("25-Mar-2026", '"April 3, 2026"'),
    "letters.csv": CLEAN.replace("true", "Y").replace("false", "N"),
    "array.json": json.dumps(ROWS, default=str, indent=2),
    "array.json.gz": gzip.compress(json.dumps(ROWS, default=str).encode()),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream": arrow(pa.ipc.new_stream),
}


@pytest.mark.parametrize("has_types", [False, True])
@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_gives_the_clean_files_table(landing, path, name, has_types):
    earlier = {"earlier.csv": CLEAN.replace("Köln", "Bonn")} if has_types else {}

    worker = load(landing, path, earlier | {name: SAVED[name]})

    assert (worker.rejects, by_key(read_deltalake(path))) == ([], by_key(ROWS))


@pytest.mark.parametrize(
    ("cell", "option", "value"),
    [
        ("03/04/2026", {"date_order": "dmy"}, dt.date(2026, 4, 3)),
        ("3/4/2026 2:30 PM", {"date_order": "mdy"}, dt.datetime(2026, 3, 4, 14, 30)),
        ('"1,234"', {"decimal_separator": "comma"}, 1.234),
        ('"1,234"', {"decimal_separator": "point"}, 1234),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(landing, tmp_path, cell, option, value):
    (reject,) = load(landing, tmp_path / "unsettled", {"a.csv": f"id,v\n1,{cell}\n"}).rejects
    assert "--set {}={}".format(*next(iter(option.items()))) in reject.reason

    load(landing, tmp_path / "settled", {}, **option)
    assert values(tmp_path / "settled") == {1: value}


@pytest.mark.parametrize(
    "cells", [["NO", "NO"], ["1.2.10", "1.2.11"], ["NA", "US"], ["0 800", "1"]]
)
def test_text_that_only_resembles_something_else_stays_text(landing, path, cells):
    load(landing, path, {"a.csv": f"id,v\n1,{cells[0]}\n2,{cells[1]}\n"})

    assert list(values(path).values()) == cells


@pytest.mark.parametrize(
    "name", ["gzip.csv.gz", "utf-16.txt", "array.json", "array.json.gz", "file.arrow"]
)
def test_a_decoded_file_resumes_at_each_chunk(tmp_path, name):
    file = drop(tmp_path, name, SAVED[name])
    chunks = chunks_of(file, chunk_bytes=140 if "json" in name else 40)

    assert len(chunks) > 1
    for done, chunk in enumerate(chunks[:-1], 1):
        assert records_of(chunks[:done] + chunks_of(file, chunk.next)) == records_of(
            chunks_of(file)
        )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "bomb.csv.gz",
            lambda: gzip.compress(b"id\n" + b"1\n" * 25_000_000, 6),
            "expands over 250 times",
        ),
        ("wide.csv", lambda: "id," + ",".join(map(str, range(5000))), "the limit is 5,000"),
        ("wide.jsonl", lambda: [{"id": 1, str(n): 1} for n in range(6000)], "the limit is 5,000"),
        ("cut.csv.gz", lambda: SAVED["gzip.csv.gz"][:-12], "not a whole gzip file"),
        ("cut.json", lambda: SAVED["array.json"][:-12], "not valid JSON from line 9"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_a_file_past_a_limit_or_cut_short_is_refused(tmp_path, name, content, message):
    with pytest.raises(InvalidInput, match=message):
        chunks_of(drop(tmp_path, name, content()))


EVENT = {
    "schema": {
        "fields": [
            {
                "field": "after",
                "type": "struct",
                "fields": [
                    {"field": "id", "type": "int32"},
                    {
                        "field": "d",
                        "type": "bytes",
                        "name": "org.apache.kafka.connect.data.Decimal",
                        "parameters": {"scale": "2"},
                    },
                ],
            }
        ]
    },
    "payload": {"op": "u", "before": {"id": 2}, "after": {"id": 1, "d": "AxY="}},
}


@pytest.mark.parametrize(
    "name", ["titled.csv", "named.csv", "utf-16.txt", "array.json", "events.jsonl"]
)
def test_mangled_files_give_rows_rejects_or_a_clear_error(tmp_path, name):
    sound = SAVED.get(name) or f"{json.dumps(EVENT)}\n" * 2
    sound, pick, outcomes = (
        sound.encode() if isinstance(sound, str) else sound,
        random.Random(0),
        set(),
    )
    settings = {"roles": Roles(key=["id"]), "format": "debezium" if "events" in name else "auto"}
    for _ in range(300):
        content = bytearray(sound)
        for _ in range(pick.randint(1, 3)):
            at = pick.randrange(len(content))
            content[at : at + pick.randint(0, 4)] = pick.choices(
                b'",;\r\n{}[]:\\09.-e \0\xff', k=pick.randint(0, 3)
            )
        try:
            batches = [
                chunk.batch for chunk in chunks_of(drop(tmp_path, name, bytes(content)), **settings)
            ]
            outcomes.add(len(conform(batches, pa.schema([]), settings["roles"]).rows) > 0)
        except InvalidInput:
            outcomes.add("refused")

    assert True in outcomes
    assert len(outcomes) > 1


def test_a_row_of_totals_is_rejected_and_does_not_make_the_key_text(landing, path):
    worker = load(landing, path, {"a.csv": "id,v\n1,2\n2,3\nTotal,5\n"})

    assert (values(path), [r.record for r in worker.rejects]) == ({1: 2, 2: 3}, ["Total,5"])


@pytest.mark.parametrize(
    "text", ['id,v,tags\n1,1.259,"1,2"\n', "id;v;tags\n1;1.259;1,2\n2;1.259;a\n"]
)
def test_free_text_has_no_say_in_how_numbers_are_read(landing, path, text):
    load(landing, path, {"a.csv": text})

    assert values(path)[1] == 1.259


def test_neither_free_text_nor_a_later_file_settles_an_ambiguous_date(landing, path):
    load(landing, path, {"0.csv": "id,v,note\n0,2026-01-01,a\n"})
    files = {
        "a.csv": "1,03-04-2026,a",
        "b.csv": "2,03/04/2026,no 14/2/77",
        "c.csv": "3,25-04-2026,a",
    }

    worker = load(landing, path, {name: f"id,v,note\n{row}\n" for name, row in files.items()})

    assert [reject.origin for reject in worker.rejects] == ["a.csv", "b.csv"]


@pytest.mark.parametrize(
    "cell",
    [
        "Wed, 04 Mar 2026 10:00:00 GMT",
        "Wed, 4 Mar 2026 11:00:00 +0100 (CET)",
        "Wed, 04 Mar 2026 05:00 EST",
        "Wednesday, 04-Mar-26 10:00:00 GMT",
        "Wed Mar  4 10:00:00 2026",
        "Wed Mar 04 02:00:00 PST 2026",
        "Wed Mar 04 10:00:00 +0000 2026",
        "Wed Mar 4 15:30:00 2026 +0530",
        "Wed Mar 04 2026 11:00:00 GMT+0100 (Central European Standard Time)",
        "Wednesday, March 4th, 2026 at 12:00\u202fPM GMT+2",
        "04/Mar/2026:10:00:00 +0000",
        "2026-03-04 10:00:00 +0000 UTC",
    ],
)
def test_a_time_in_words_is_read_with_its_zone(cell):
    (plain,) = respell(pa.array([cell]), TIMESTAMP, Locale(may_guess=False)).to_pylist()

    time = dt.datetime.fromisoformat(plain)
    assert time.replace(tzinfo=time.tzinfo or dt.UTC) == dt.datetime(2026, 3, 4, 10, tzinfo=dt.UTC)


def test_a_zone_name_that_has_several_meanings_is_not_guessed():
    cells = pa.array(["Wed Mar 04 10:00:00 CST 2026"])

    assert respell(cells, TIMESTAMP, Locale()) == cells


def test_json_without_rows_is_an_empty_file(cli, tmp_path, path):
    files = {"a.json": "[]", "b.jsonl": "", "c.jsonl": '{"id": 1, "v": 1}\r{"id": 2, "v": 2}\r'}

    cli("upsert", path, *(drop(tmp_path, *file) for file in files.items()), "--key", "id")

    assert values(path) == {1: 1, 2: 2}
