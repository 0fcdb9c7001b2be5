"""Following `headrace.toml` while the cluster runs."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from headrace.cluster.core.sinks import Sink
from headrace.cluster.registrar import Declared
from headrace.errors import InvalidUsage
from headrace.service.configuration.checking import CheckedTable, check_tables
from headrace.service.configuration.config import Config, read_sections, state_dir_of
from headrace.service.reporter import Reporter, Troubles
from headrace.sources.postgres.settings import Mirror

# An editor may be halfway through the file, which then lacks some tables.
_SETTLE_SECONDS = 1
_WHOLE_FILE = "file"  # Stands for a section among the mistakes.
_READ_AT_START = ("redis", "state_dir", "flower")


class LiveConfig:
    """What is to be served. A section that has a mistake stays as it last was without one."""

    def __init__(self, file: str, state_dir: str | None, reporter: Reporter) -> None:
        """Raise if the file has a mistake that leaves nothing to serve."""
        self._file, self._reporter = Path(file), reporter
        self._applied = self._seen = self._content()
        self._seen_at = time.monotonic()
        self.config = read_sections(file)
        self.state_dir = state_dir_of(self.config, state_dir)
        self.sinks: dict[str, Sink] = {}
        self.mirrors: dict[str, Mirror] = {}
        self.tables: dict[str, Declared] = {}  # Those that are, or were, without a mistake.
        self.mistakes: dict[str, str] = {}
        self._checked: dict[str, CheckedTable] = {}
        self._take_up(self.config)
        if not (self.tables or self.mirrors):
            raise InvalidUsage(next(iter(self.mistakes.values())))
        self._unheeded = Troubles(reporter, "Not taken up")
        self._unheeded.update(self.mistakes.values())

    @property
    def declared(self) -> list[Declared]:
        """A table that has only had a mistake fails to open, and keeps any earlier registration."""
        sections = (section.partition(".") for section in self.mistakes)
        faulty = (
            name for kind, _, name in sections if kind == "tables" and name not in self.tables
        )
        refusals = (
            Declared(name, partial(_refuse, self.mistakes[f"tables.{name}"]), [], "auto")
            for name in faulty
        )
        return [*self.tables.values(), *refusals]

    def follow(self) -> bool:
        """Take up a change of the file, and return whether there was one."""
        if (content := self._content()) != self._seen:
            self._seen, self._seen_at = content, time.monotonic()
        if content == self._applied or time.monotonic() < self._seen_at + _SETTLE_SECONDS:
            return False
        self._applied, before = content, self.tables
        sinks, mirrors = self.sinks, self.mirrors
        try:
            config = read_sections(str(self._file))
        except InvalidUsage as error:
            self.mistakes = {_WHOLE_FILE: str(error)}
        else:
            for key in _READ_AT_START:
                if getattr(config, key) != getattr(self.config, key):
                    self._reporter.note(f"The change of {key} takes effect at the next start.")
            self._take_up(config)
        self._unheeded.update(self.mistakes.values())
        self._report_tables(before)
        for name in sorted(sinks.keys() - self.sinks.keys()):
            self._reporter.note(
                f"Removing the subscription {name}. Its tables keep its position until "
                f"'headrace changes TABLE --name {name} --drop'."
            )
        for name in sorted(mirrors.keys() - self.mirrors.keys()):
            self._reporter.note(
                f"Removing the source {name}. Its slot retains the server's log until "
                "'headrace mirror URL LAKE --remove'."
            )
        return True

    def _take_up(self, config: Config) -> None:
        checked, self.mistakes = check_tables(
            self._with_last_topics(config), self.state_dir, self._checked
        )
        self.tables = {
            name: self.tables[name]
            if table is self._checked.get(name)
            else table.declared(self._reporter)
            for name, table in checked.items()
        }
        kept = {n: sink for n, sink in self.sinks.items() if f"subscriptions.{n}" in self.mistakes}
        self.sinks = kept | {sink.name: sink for sink in config.sinks}
        sound = {n: each for n, each in self.mirrors.items() if f"sources.{n}" in self.mistakes}
        self.mirrors = sound | {mirror.name: mirror for mirror in config.mirrors}
        self.config, self._checked = config, checked

    def _with_last_topics(self, config: Config) -> Config:
        """While a source's section has a mistake, no running table loses a topic."""
        if not any(section.startswith("sources.") for section in config.mistakes):
            return config
        running = {name: table.config for name, table in self._checked.items()}
        tables = [
            last
            if len((last := running.get(table.name, table)).topics) > len(table.topics)
            else table
            for table in config.tables
        ]
        return replace(config, tables=tables)

    def _report_tables(self, before: Mapping[str, Declared]) -> None:
        changed = [n for n, table in self.tables.items() if before.get(n, table) is not table]
        for verb, tables in [
            ("Adding", self.tables.keys() - before.keys()),
            ("Changing", changed),
            ("Removing", before.keys() - self.tables.keys()),
        ]:
            if tables:
                self._reporter.note(f"{verb} {', '.join(sorted(tables))}.")
        for name in changed:
            for warning in self._checked[name].warnings:
                self._reporter.note(f"{name}: {warning}")

    def _content(self) -> bytes | None:
        with suppress(OSError):
            return self._file.read_bytes()
        return None


def _refuse(mistake: str) -> NoReturn:
    raise InvalidUsage(mistake)
