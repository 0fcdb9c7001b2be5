"""The manual's examples run, and its reference leaves nothing out."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_origin, get_type_hints

import click
import pytest

import headrace
from headrace.cli.main import headrace as root_command
from headrace.cluster.core import names
from headrace.options import Options
from headrace.service.configuration import config, sections
from support.processes import wait_until
from support.topics import Topic

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
COMMAND_LINE = re.compile(r"^headrace ", re.MULTILINE)
# The README installs Headrace and calls it by its path. The tests have it installed already.
INSTALLING = re.compile(r"^(python3 -m venv .* && )?\.venv/bin/(?=headrace )", re.MULTILINE)


def examples_of(page):
    """Each is a language, the code, and what the page says it prints.

    Shell blocks that neither call `headrace` nor show their output are for installing and
    developing, as in `.ci/run`.
    """
    return [
        (language, code, output)
        for language, code, output in BLOCK.findall(INSTALLING.sub("", page.read_text()))
        if language in ("python", "toml")
        or (language == "sh" and (output or COMMAND_LINE.search(code)))
    ]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


class Reader:
    """Follows a page from the top, in a folder that has only `examples/`."""

    def __init__(self, cli):
        self.cli, self.namespace = cli, {}

    def follow(self, language, code, output):
        if language == "python":
            assert "assert " in code
            exec(code, self.namespace)
        elif language == "toml":
            # Flower has its own tests, and would compete with them for its port.
            (self.cli.folder / "headrace.toml").write_text(f"flower.enabled = false\n{code}")
            config.read_config("headrace.toml")
        else:
            printed = "".join(map(self._type, code.splitlines()))
            if output:
                assert printed == output

    def _type(self, line):
        program, *words = shlex.split(line, comments=True)
        if program != "headrace":
            return subprocess.check_output(line, shell=True, text=True)
        if words[-1] == "&":
            self._start(words[:-1])
            return ""
        words = [found for word in words for found in _expanded(word)]
        given = root_command.commands[words[0]].make_context(words[0], words[1:]).params
        is_service = given.get("once") is False and not given.get("remove")
        if given.get("follow") or given.get("watch") or is_service:
            return ""  # It would never end, so parsing it is the whole check.
        status = re.search(r"# Exits with (\d)", line)
        return self.cli(*words, status=int(status[1]) if status else 0).stdout

    def _start(self, words):
        """The pages tell their reader to wait for the word "Serving", and for the workers."""
        log = self.cli.folder / "stderr.txt"
        before = log.stat().st_size if log.exists() else 0
        process = self.cli.start(*words)
        wait_until(lambda: b"Serving" in log.read_bytes()[before:] or process.poll() is not None)
        assert process.poll() is None, self.cli.stderr
        wait_until(lambda: all(group["is_live"] for group in self.cli.json("status")["groups"]))


def _expanded(word):
    return sorted(map(str, Path().glob(word))) if word.endswith("/*") else [word]


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=name_of)
@pytest.mark.slow
def test_a_pages_examples_do_what_it_says(page, cli, monkeypatch, request):
    if any("postgresql://" in code for _, code, _ in examples_of(page)):
        server = request.getfixturevalue("postgres_servers")(18)
        monkeypatch.setenv("PATH", str(server.programs), prepend=os.pathsep)
        for name, value in {"HOST": "127.0.0.1", "PORT": server.port, "USER": "postgres"}.items():
            monkeypatch.setenv(f"PG{name}", str(value))
    monkeypatch.chdir(cli.folder)
    shutil.copytree(ROOT / "examples", "examples")
    for path in Path("examples").rglob("*"):
        os.utime(path, (1e9, 1e9))  # Files load in order of time, which a checkout does not keep.
    reader, address = Reader(cli), "localhost:9092"
    if any("kafka://" in code for _, code, _ in examples_of(page)):
        address = Topic(request.getfixturevalue("kafka"), name="orders").kafka.address

    for language, code, output in examples_of(page):
        reader.follow(language, code.replace("localhost:9092", address), output)


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=name_of)
def test_a_page_that_needs_deltalake_says_so(page):
    """The tests have it, but a reader's install does not."""
    code = "".join(code for _, code, _ in examples_of(page))

    assert not re.search(r"deltalake|_delta\(", code) or "pip install deltalake" in page.read_text()


def flags_of(command):
    options = (each for each in command.params if isinstance(each, click.Option))
    return {flag for option in options for flag in (*option.opts, *option.secondary_opts)}


def section(page, heading):
    return (DOCS / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def first_cells(text):
    """Return the names in the first column of each table."""
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`(.*?)`", cell)}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_page_names_only_real_commands_flags_and_links(page):
    text = page.read_text()

    for name, rest in re.findall(r"`headrace\s+([a-z]+)([^`]*)`", text):
        assert set(FLAG.findall(rest)) <= flags_of(root_command.commands[name]) | {"--help"}
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\(([^)#]+)", (DOCS / "README.md").read_text()))

    assert {DOCS / path for path in listed} == set(DOCS.rglob("*.md")) - {DOCS / "README.md"}


def test_the_reference_has_every_command_with_exactly_its_flags():
    shared = {
        f"[{kind}](#{kind}-flags)": section("reference/commands.md", f"{kind.title()} flags")
        for kind in ("table", "service")
    }
    rows = re.findall(
        r"^\| `headrace (\w+)(.*\n(?:\| \|.*\n)*)",
        (DOCS / "reference/commands.md").read_text(),
        re.MULTILINE,
    )
    documented = {
        name: set(FLAG.findall(text + "".join(shared[link] for link in shared if link in text)))
        for name, text in rows
    }

    assert documented == {name: flags_of(each) for name, each in root_command.commands.items()}


def test_every_option_is_documented_with_its_default():
    options = (DOCS / "reference/options.md").read_text().split("\n## headrace.toml\n")[0]
    documented = dict(re.findall(r"^\| `([a-z_]+)` \| (\S+) \|", options, re.MULTILINE))

    assert documented.keys() == {option.name for option in fields(Options)}
    assert Options.parse(documented) == Options()


def test_every_key_of_the_config_file_is_documented_in_its_section():
    documented = re.split(
        r"^\| In .*", section("reference/options.md", "headrace.toml"), flags=re.MULTILINE
    )
    hints = get_type_hints(sections.TopSection)
    top = {key for key, kind in hints.items() if get_origin(kind) is not dict}
    top |= {f"flower.{key}" for key in get_type_hints(sections.FlowerSection)}
    others = (
        sections.TableSection,
        sections.SourceSection,
        sections.TopicSection,
        sections.SubscriptionSection,
    )

    assert list(map(first_cells, documented)) == [top, *(set(get_type_hints(s)) for s in others)]


def test_every_environment_variable_is_documented():
    between_parts = {"FLOWER_ADDRESS", "HELD_GROUP", "MAINTENANCE_ON_DEMAND", "PART", "SINK"}
    between_parts |= {"HIDDEN_URL", "MIRROR", "NODE", "REBALANCE_SECONDS"}
    folders = ("shared", "workers", "scheduler")
    source = "".join(file.read_text() for name in folders for file in (ROOT / name).rglob("*.py"))
    read = set(re.findall(r'"HEADRACE_(\w+)"', source)) - between_parts

    assert read == set(
        re.findall(r"\| `HEADRACE_(\w+)`", section("reference/options.md", "Environment"))
    )


def test_every_public_name_and_member_is_documented():
    def words_of(*pages):
        spans = re.findall(r"`([^`\n]+)`", "".join((DOCS / page).read_text() for page in pages))
        return set(re.findall(r"\w+", " ".join(spans)))

    classes = [each for name in headrace.__all__ if type(each := getattr(headrace, name)) is type]
    members = {name for each in classes for name in vars(each)}
    members |= {field.name for each in filter(is_dataclass, classes) for field in fields(each)}
    public = {name for name in members if not name.startswith("_")}

    assert set(headrace.__all__) <= words_of("reference/library.md")
    assert public <= words_of(
        "reference/library.md", "guides/producers.md", "guides/operations.md", "guides/feed.md"
    )


def test_every_redis_key_is_in_the_stored_format():
    def shapes(keys):
        return {re.sub(r"\{\w+\}|[A-Z]+", "*", key) for key in keys}

    used = re.findall(r'"(headrace:[^"]+)"', Path(names.__file__).read_text())

    assert shapes(first_cells(section("reference/stored-format.md", "Redis"))) == shapes(used)
