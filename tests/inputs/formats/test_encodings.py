"""Text in other encodings than UTF-8."""

import subprocess
import sys

import pytest

from headrace.errors import UnreadableFile
from headrace.options import Options
from support.files import drop
from support.inputs import chunks_of, records_of


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("cell", ["é", "山田" * 200, "😀" * 200, "x" + "😀" * 200], ids=len)
def test_each_form_of_unicode_is_found(tmp_path, encoding, cell):
    file = drop(tmp_path, "f.csv", f"id,v\n1,{cell}\n".encode(encoding))

    assert records_of(chunks_of(file)) == [{"id": "1", "v": cell}]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_is_found_by_its_first_letters(tmp_path, encoding):
    file = drop(tmp_path, "f.csv", "id,名前,住所\n1,山田,東京\n".encode(encoding))

    assert records_of(chunks_of(file)) == [{"id": "1", "名前": "山田", "住所": "東京"}]


@pytest.mark.parametrize("chunk_bytes", [1 << 19, 16 << 20])
@pytest.mark.parametrize("cell", ["José", "€", "\0ü\0", "ÿþ"])
def test_windows_1252_is_found_however_late_it_shows(tmp_path, cell, chunk_bytes):
    text = "id,v\n" + f"1,{'x' * 99}\n" * 12_000 + f"2,{cell}"

    chunks = chunks_of(drop(tmp_path, "f.csv", text.encode("cp1252")), chunk_bytes=chunk_bytes)

    assert records_of(chunks)[-1]["v"] == cell
    assert "Windows-1252" in chunks[-1].batch.notices[0]


def test_the_summary_says_once_that_windows_1252_was_assumed(cli, tmp_path, landing, path):
    files = [drop(landing, f"{n}.csv", f"id,v\n{n},Łódź\n".encode("cp1250")) for n in (1, 2)]

    for done in (
        cli("upsert", path, *files, "--key", "id"),
        cli("run", landing, tmp_path / "other", "--key", "id", "--once", "--set=settle_time=0"),
    ):
        assert (done.stderr.count("Windows-1252"), done.stderr.count("encoding=")) == (1, 1)
    assert cli("upsert", path, *files, "--set", "encoding=cp1250").stderr == ""


def test_a_byte_order_mark_wins_over_the_option(tmp_path):
    file = drop(tmp_path, "f.csv", "v\né\n".encode("utf-16"))

    assert records_of(chunks_of(file, options=Options(encoding="cp1251"))) == [{"v": "é"}]


def test_utf_8_with_a_damaged_byte_is_refused_and_not_garbled(tmp_path):
    with pytest.raises(UnreadableFile, match="encoding="):
        chunks_of(drop(tmp_path, "f.csv", "v\nKöln\n".encode() + b"K\xf6ln\n"))


def test_the_detector_is_imported_only_when_it_is_needed():
    code = "import sys, headrace.inputs.formats.readers; sys.exit('chardet' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
