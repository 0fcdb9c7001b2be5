import re
from dataclasses import fields
from pathlib import Path

import pytest

from headrace.options import Options

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda p: p.name
)
def test_a_pages_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(EXAMPLE.findall(page.read_text()))

    assert "assert " in code
    exec(code, {})


def test_every_option_is_documented_with_its_default():
    page = (ROOT / "docs" / "options.md").read_text()
    documented = dict(re.findall(r"^\| `([a-z_]+)` \| (\S+) \|", page, re.MULTILINE))

    assert documented.keys() == {option.name for option in fields(Options)}
    assert Options.parse(documented) == Options()
