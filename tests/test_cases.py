"""Small inputs with their right results. Each numbered drop of a case is loaded by one command."""

import datetime as dt
import json
import sys
import time
from decimal import Decimal
from pathlib import Path

import pytest

from headrace.cli.main import main
from support.files import drop
from support.readers import read_deltalake

CASES = sorted(file.parent for file in Path(__file__).parent.glob("cases/*/case.json"))


def comparable(value):
    if isinstance(value, dt.date):
        return value.isoformat()
    return float(value) if isinstance(value, Decimal) else value


@pytest.fixture
def upsert(monkeypatch, capsys):
    """Runs the command in this process, since starting one takes longer than most cases do."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["headrace", "upsert", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_leaves_its_expected_rows(cli, upsert, landing, path, case):
    spec = json.loads((case / "case.json").read_text(encoding="utf-8"))
    statuses = set()
    for folder in sorted(entry for entry in case.iterdir() if entry.is_dir()):
        files = []
        for source in sorted(folder.iterdir()):
            days = spec.get("age_days", {}).get(source.name)
            modified = days and time.time() - days * 86_400
            files.append(drop(landing, source.name, source.read_bytes(), modified))
        if spec.get("landing"):
            status = cli.start("run", landing, path, "--once", *spec["flags"]).wait()
            said = cli.stderr
        else:
            status, said = upsert(path, *files, *spec["flags"])
        if status in (1, 2) and "or_refusal_naming" in spec:
            assert spec["or_refusal_naming"] in said.lower()
            return
        statuses.add(status)

    columns = list(spec["expected"][0])
    found = [{c: comparable(row[c]) for c in columns} for row in read_deltalake(path).to_pylist()]
    assert (len(found), [row for row in spec["expected"] if row not in found]) == (
        len(spec["expected"]),
        [],
    )
    assert statuses - {0} == ({3} if spec["rejects"] else set()), said
