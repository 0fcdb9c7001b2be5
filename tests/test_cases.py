"""Small inputs with their right results. Each numbered drop of a case is loaded by one command."""

import datetime as dt
import json
import time
from decimal import Decimal
from pathlib import Path

import pytest

from support.files import drop
from support.readers import read_deltalake

CASES = sorted(file.parent for file in Path(__file__).parent.glob("cases/*/case.json"))


def comparable(value):
    if isinstance(value, dt.date):
        return value.isoformat()
    return float(value) if isinstance(value, Decimal) else value


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_leaves_its_expected_rows(cli, landing, path, case):
    spec = json.loads((case / "case.json").read_text(encoding="utf-8"))
    statuses = set()
    for folder in sorted(entry for entry in case.iterdir() if entry.is_dir()):
        files = []
        for source in sorted(folder.iterdir()):
            days = spec.get("age_days", {}).get(source.name)
            modified = days and time.time() - days * 86_400
            files.append(drop(landing, source.name, source.read_bytes(), modified))
        command = (
            ["run", landing, path, "--once"] if spec.get("landing") else ["upsert", path, *files]
        )
        statuses.add(cli.start(*command, *spec["flags"]).wait())

    columns = list(spec["expected"][0])
    found = [{c: comparable(row[c]) for c in columns} for row in read_deltalake(path).to_pylist()]
    assert (len(found), [row for row in spec["expected"] if row not in found]) == (
        len(spec["expected"]),
        [],
    )
    assert statuses - {0} == ({3} if spec["rejects"] else set()), cli.stderr
