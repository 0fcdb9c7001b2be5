import bz2
import gzip
import random
import struct
import subprocess
import sys
import zipfile
from contextlib import suppress

import pytest

from headrace import InvalidInput, Table
from headrace.errors import UnreadableFile
from headrace.inputs.formats.zip_archive import file_of
from headrace.inputs.roles import Roles
from headrace.sources.landing.outcomes import FileStatus
from support.files import drop
from support.inputs import chunks_of, records_of
from support.landing import AT_ONCE, Landing, load
from support.uploads import parquet, rows_of, upsert, workbook, zipped

CSV = b"id,v\n1,a\n2,b\n"
ROWS = [{"id": 1, "v": "a"}, {"id": 2, "v": "b"}]
BOMB = b"id,v\n" + b"1,a\n" * (10 << 20)


def numbered(keys):
    return "id,v\n" + "".join(f"{key},v{key}\n" for key in keys)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv.bz2", bz2.compress(CSV)),
        ("a", bz2.compress(CSV)),
        ("a.csv.bz2", bz2.compress(CSV[:7]) + bz2.compress(CSV[7:])),
        ("a.jsonl.bz2", bz2.compress(b'{"id":1,"v":"a"}\n{"id":2,"v":"b"}')),
        ("a.zip", zipped({"a.csv": CSV})),
        ("a", zipped({"a": CSV}, zipfile.ZIP_STORED)),
    ],
    ids=["bz2", "no suffix", "several streams", "json", "zip", "stored"],
)
def test_a_compressed_file_gives_its_rows(path, name, content):
    upsert(path, name, content)

    assert rows_of(path) == ROWS


def test_a_csv_file_that_begins_as_bzip2_does_is_csv(path):
    upsert(path, "a.csv", "BZh9,id\nx,1\n")

    assert rows_of(path) == [{"BZh9": "x", "id": 1}]


def test_a_bzip2_file_is_refused_wherever_a_stream_is_cut(tmp_path):
    first, second = bz2.compress(CSV), bz2.compress(b"3,c\n")
    for length in set(range(1, len(first + second))) - {len(first)}:
        with pytest.raises(UnreadableFile, match="not a whole bz2 file"):
            chunks_of(drop(tmp_path, "a.csv.bz2", (first + second)[:length]))


def test_members_of_every_format_load_in_the_order_of_their_names(path):
    members = {
        "e.xlsx": workbook([["id", "v"], [5, "sheet"]]),
        "d/part.parquet": parquet([{"id": 4, "v": "parquet"}, {"id": 5, "v": "old"}]),
        "c.jsonl.gz": gzip.compress(b'{"id":3,"v":"json"}\n{"id":4,"v":"old"}\n'),
        "../b.csv": "id;v\n2;csv\n3;old\n",
        "d/": "",
        **dict.fromkeys(["__MACOSX/b.csv", "d/.DS_Store", ".git/x", "d\\Thumbs.db"], "\0\0junk"),
    }

    upsert(path, "in/all.zip", zipped(members))

    assert [row["v"] for row in rows_of(path)] == ["csv", "json", "parquet", "sheet"]
    assert not list(path.parent.rglob("b.csv"))


def test_a_zip_archive_can_be_piped_in(path):
    archive = drop(path.parent, "a.zip", zipped({"a.csv": CSV}))
    command = [sys.executable, "-m", "headrace", "upsert", str(path), "-", "--key", "id"]

    subprocess.run(command, input=archive.read_bytes(), check=True, capture_output=True)

    assert rows_of(path) == ROWS


def test_a_reject_names_its_member_and_the_line_in_it(path):
    result = upsert(path, "a.zip", zipped({"a.csv": CSV, "in/b.csv": "id,v\n,x\n3,c,extra\n"}))

    archive = str(path.with_name("a.zip"))
    assert [(r.origin, r.line) for r in result.rejects] == [
        (f"{archive}//in/b.csv", 2),
        (f"{archive}//in/b.csv", 3),
    ]
    assert file_of(result.rejects[0].origin) == archive


def test_reading_resumes_from_every_offset(tmp_path):
    members = {
        "a.csv": numbered(range(30)),
        "b.csv": "",
        "c.csv.gz": gzip.compress(numbered(range(30, 60)).encode()),
        "d.xlsx": workbook([["id"], *([key] for key in range(60, 90))]),
    }
    file = drop(tmp_path, "a.zip", zipped(members))

    chunks = chunks_of(file, chunk_bytes=64)

    assert [int(record["id"]) for record in records_of(chunks)] == list(range(90))
    offsets = [chunk.next for chunk in chunks[:-1]]
    assert offsets == sorted(set(offsets))
    assert len(offsets) > 8
    for done, offset in enumerate(offsets, 1):
        assert records_of(chunks_of(file, offset, chunk_bytes=64)) == records_of(chunks[done:])


def test_each_member_starts_a_file_and_says_if_its_last_line_is_open(tmp_path):
    chunks = chunks_of(drop(tmp_path, "a.zip", zipped({"a.csv": "id\n1\n2", "b.csv": CSV})))

    assert [(c.batch.starts_file, c.batch.unterminated_line) for c in chunks] == [
        (True, 3),
        (True, None),
    ]


def test_a_landing_folder_loads_an_archive_in_several_commits(landing, path):
    Table.create(path, key="id", options=AT_ONCE)
    drop(landing, "a.zip", zipped({"a.csv": numbered(range(20)), "b.csv": numbered(range(20, 40))}))
    drop(landing, "b.csv.bz2", bz2.compress(numbered([40]).encode()))
    worker = Landing(landing, path, chunk_bytes=64, commit_bytes=1)

    worker.run()

    assert [row["id"] for row in rows_of(path)] == list(range(41))
    assert worker.fates == dict.fromkeys(["a.zip", "b.csv.bz2"], FileStatus.LOADED)
    assert Table.open(path).version > 4


def test_a_landed_archive_counts_the_rejects_of_all_its_members(landing, path):
    worker = load(landing, path, {"a.zip": zipped({"a.csv": CSV + b",x\n", "b.csv": "id,v\n,y\n"})})

    assert [(file.rows, file.rejected) for file in worker.log.latest.values()] == [(2, 2)]


def test_an_archive_that_is_set_aside_says_which_members_are_loaded(landing, path):
    Table.create(path, key="id", options=AT_ONCE)
    large = numbered(range(100_000)).replace("id", "no key")  # A small one would be tried first.
    drop(landing, "a.zip", zipped({"a.csv": CSV, "b.csv": CSV, "c.csv": large}))

    (worker := Landing(landing, path, commit_bytes=1)).run()

    assert "(Its first 2 members and 0 rows of the next are loaded.)" in worker.rejects[0].reason


def test_a_landing_folder_sets_a_cut_off_archive_aside(landing, path):
    worker = load(landing, path, {"a.zip": zipped({"a.csv": CSV})[:-30], "b.csv": CSV})

    assert worker.fates == {"a.zip": FileStatus.REJECTED, "b.csv": FileStatus.LOADED}


def test_an_archives_members_are_one_export(path):
    upsert(path, "a.csv", CSV + b"3,c\n")

    upsert(
        path, "b.zip", zipped({"a.csv": "id,v\n1,a\n", "b.json": '[{"id":2,"v":"b"}]'}), mode="sync"
    )

    assert rows_of(path) == ROWS


def test_a_sync_refuses_a_member_whose_json_array_is_cut_off(path):
    with pytest.raises(UnreadableFile, match="JSON array has no end"):
        upsert(path, "a.zip", zipped({"a.json": '[{"id":1},', "b.csv": CSV}), mode="sync")


def with_field(content, local_at, central_at, form, value):
    """Change a field in both headers of an archive's only member."""
    changed = bytearray(content)
    struct.pack_into(form, changed, local_at, value)
    struct.pack_into(form, changed, content.rindex(b"PK\x01\x02") + central_at, value)
    return bytes(changed)


def cut_after_a_workbook():
    content = zipped({"a.xlsx": workbook([["id"], [1]]), "b.csv": CSV}, zipfile.ZIP_STORED)
    return content[: content.rindex(CSV)]


REFUSED = {
    "is encrypted": lambda: with_field(zipped({"a.csv": CSV}), 6, 8, "<H", 1),
    "a.zip//b.zip is an archive inside": lambda: zipped({"a.csv": CSV, "b.zip": zipped({})}),
    "a.zip//b is an archive inside": lambda: zipped({"b": zipped({"a.csv": CSV})}),
    "holds no file": lambda: zipped({}),
    "holds no file that is not hidden": lambda: zipped({".a.csv": CSV}),
    "not compressed with Deflate": lambda: zipped({"a.csv": CSV}, zipfile.ZIP_LZMA),
    "a.zip is cut off": cut_after_a_workbook,
    "a.zip//a.csv is cut off or damaged": lambda: zipped(
        {"a.csv": CSV}, zipfile.ZIP_STORED
    ).replace(b"2,b", b"2,c"),
    "a.zip expands": lambda: zipped({f"{n}.csv": BOMB[: 5 << 20] for n in range(8)}),
    ".gz expands": lambda: zipped(
        dict.fromkeys([f"{n}.gz" for n in range(8)], gzip.compress(BOMB[: 5 << 20]))
    ),
    "a.zip//large.csv is cut off or damaged": lambda: with_field(
        zipped({"large.csv": BOMB}), 22, 24, "<I", 13
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_archive_that_cannot_be_read_is_refused_with_the_cause(path, message):
    with pytest.raises(UnreadableFile, match=message):
        upsert(path, "a.zip", REFUSED[message]())

    assert not path.exists()


@pytest.mark.slow
def test_a_bzip2_file_may_not_expand_without_limit(path):
    with pytest.raises(UnreadableFile, match="expands over 250 times"):
        upsert(path, "a.csv.bz2", bz2.compress(BOMB[: 1 << 20]) * 40)


@pytest.mark.parametrize(
    "content",
    [zipped({"a.csv": CSV}), workbook([["id", "v"], [1, "a"], [2, "b"]])],
    ids=["zip", "xlsx"],
)
def test_damage_anywhere_is_refused_or_does_no_harm(tmp_path, content):
    places = random.Random(0).sample(range(len(content)), min(len(content), 400))
    flipped = [content[:at] + bytes([content[at] ^ 0x21]) + content[at + 1 :] for at in places]
    for damaged in [*flipped, *(content[:at] for at in places[:50])]:
        if damaged[:4] == content[:4]:
            with suppress(UnreadableFile):
                records = records_of(chunks_of(drop(tmp_path, "a.zip", damaged)))
                assert records == [{"id": "1", "v": "a"}, {"id": "2", "v": "b"}]


def test_members_may_give_different_parts_of_a_derived_key(path):
    types = {"a": "long", "b": "long"}
    content = zipped({"0.jsonl": '{"a": 1}', "1.jsonl": '{"b": 2}'})
    Table.create(path, key="id", derive={"id": "COALESCE(a, b)"}).alter(types=types)

    upsert(path, "a.zip", content)

    assert [row["id"] for row in rows_of(path)] == [1, 2]


def test_an_empty_member_refuses_an_export(path, tmp_path):
    table, file = Table.create(path, key="id"), tmp_path / "a.zip"
    file.write_bytes(zipped({"a.csv": numbered([1]), "b.csv": numbered([2]), "_started_1": ""}))
    table.load(file, mode="sync")
    file.write_bytes(zipped({"a.csv": numbered([1]), "b.csv": ""}))

    with pytest.raises(InvalidInput, match=r"b\.csv has no rows and no bytes"):
        table.load(file, mode="sync")

    assert len(rows_of(path)) == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [("readme.md", "Hello"), ("readme.txt", "Dear all,\nat last.\n"), ("readme.json", '{"n": 1}')],
)
def test_a_stray_member_refuses_an_archive_before_any_row_is_read(tmp_path, name, text):
    content = zipped({"data.txt": numbered(range(100)), name: text})
    (file := tmp_path / "a.zip").write_bytes(content)

    # Otherwise it would be read, and only the table would find that it lacks the key.
    with pytest.raises(InvalidInput, match="readme"):
        chunks_of(file, roles=Roles(key=["id"]))
