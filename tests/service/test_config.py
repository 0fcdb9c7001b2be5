"""Reading `headrace.toml`."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from headrace import InvalidUsage
from headrace.cluster.core.sinks import Sink
from headrace.errors import ServiceError
from headrace.service import declared
from headrace.service.configuration import checking
from headrace.service.configuration.config import read_config
from headrace.service.configuration.preview import check_config


def mistakes():
    text = Path(__file__).with_name("config_mistakes.txt").read_text()
    for group in text.split("\n\n")[1:]:
        rest = [line[2:] for line in group.splitlines() if line[0] == "+"]
        cases = group.splitlines()[len(rest) :]
        for line, message in zip(cases[::2], cases[1::2], strict=True):
            yield pytest.param("\n".join([*rest, line[2:]]), message, id=line[2:])


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text):
        Path("headrace.toml").write_text(text)
        return read_config("headrace.toml")

    return read


@pytest.mark.parametrize(("text", "message"), list(mistakes()))
def test_a_mistake_is_named_with_its_key_and_its_fix(read, text, message):
    with pytest.raises(InvalidUsage) as raised:
        read(text)

    assert str(raised.value) == message


def test_a_text_stands_for_a_list_of_one_and_variables_are_filled_in(read, monkeypatch):
    monkeypatch.setenv("WORD", "w${NOT_SET}")

    config = read("""
        groups = 256
        [tables.t]
        path = "t"
        key = "id"
        sequence = ["a", "${WORD}"]
        types.a = "${WORD}"
        options.csv_columns = ["${WORD}"]
    """)

    flags = config.tables[0].flags
    assert (config.groups, flags.key, flags.partition_by) == (256, ["id"], None)
    assert (flags.sequence, flags.types) == (["a", "w${NOT_SET}"], {"a": "w${NOT_SET}"})
    assert flags.options == {"csv_columns": ["w${NOT_SET}"]}


def test_a_subscription_passes_on_only_the_keywords_that_it_was_given(read):
    config = read("""
        tables.t.path = "t"
        subscriptions.plain.tables = "t"
        subscriptions.s = {tables = ["t"], queue = "q", max_queued = 1, before_images = false}
    """)

    tables = {"t": str(Path("t").resolve())}
    keywords = {"before_images": False}
    assert config.sinks == [
        Sink(name="plain", tables=tables, exchange="plain", queue="plain"),
        Sink(name="s", tables=tables, exchange="s", queue="q", max_queued=1, keywords=keywords),
    ]


def test_neither_the_help_nor_a_worker_imports_what_checks_the_file(monkeypatch):
    monkeypatch.setenv("HEADRACE_REDIS_URL", "redis://127.0.0.1:1/0")  # Nothing connects to it.
    modules = "headrace.cli.main, headrace_workers.__main__, headrace.cluster.worker.group"
    program = (
        f"import sys, {modules}; print('headrace.service.configuration.sections' in sys.modules)"
    )

    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize(("run", "part"), [("run_readers", "reader-s"), ("run_feeds", "feed-f")])
def test_a_reader_or_a_feed_starts_despite_a_mistake_in_another_section(tmp_path, run, part):
    (file := tmp_path / "headrace.toml").write_text(
        'redis = "redis://127.0.0.1:1/0"\n'
        'tables = {t = {path = "t", key = "id"}, bad = {path = "b", shards = "many"}}\n'
        'sources.s = {url = "postgresql://127.0.0.1:1/db", path = "lake"}\n'
        'subscriptions.f.tables = "t"\n'
    )
    reporter = mock.Mock()

    with mock.patch.multiple(
        declared, keep_running=(running := mock.Mock()), required_url=str.format
    ):
        getattr(declared, run)(str(file), reporter, redis_url=None, state_dir=None)

    assert [each.name for each in running.call_args.args[0]] == [part]
    assert "tables.bad.shards" in reporter.note.call_args.args[0]


def test_a_feed_that_cannot_start_names_its_own_mistake_too(tmp_path):
    (file := tmp_path / "headrace.toml").write_text(
        'tables = {t = {path = "t", key = "id"}, bad = {path = "b", shards = "many"}}\n'
        'subscriptions.f = {tables = "t", since = "x"}\n'
    )

    with pytest.raises(InvalidUsage, match=r"tables.bad.shards.*subscriptions.f.since"):
        declared.run_feeds(str(file), mock.Mock(), redis_url=None, state_dir=None)


def test_check_shows_a_tables_changes_though_its_broker_is_down(tmp_path):
    (file := tmp_path / "headrace.toml").write_text(
        'tables.t = {path = "t", key = "id"}\n'
        'sources.s = {url = "kafka://127.0.0.1:1/orders", tables = ["t"]}\n'
    )

    with mock.patch.object(checking, "open_checked", side_effect=ServiceError("It is down.")):
        report = check_config(str(file), redis_url=None, state_dir=None)

    assert report.changes["t"][0] == f"create {tmp_path / 't'}"
    assert report.mistakes == [f"{file}: tables.t: It is down."]


def test_a_table_may_lie_in_a_lake_beside_the_mirrored_ones(tmp_path):
    (file := tmp_path / "headrace.toml").write_text(
        'tables = {a = {path = "lake/a", key = "id"}, b = {path = "lake/own/b", key = "id"}}\n'
        'sources.s = {url = "postgresql://127.0.0.1:1/db", path = "lake", tables = "public.*"}\n'
    )

    assert [table.name for table in read_config(str(file)).tables] == ["a", "b"]
