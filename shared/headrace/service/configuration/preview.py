"""What serving `headrace.toml` would change or refuse, as `headrace check` says it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.cluster.core.registry import Registration, Registry
from headrace.cluster.core.transport.connection import connect, reporting_outages
from headrace.errors import HeadraceError, MissingColumn
from headrace.service.configuration.checking import check_tables
from headrace.service.configuration.config import read_sections, state_dir_of
from headrace.service.running import running_url


@dataclass(frozen=True, kw_only=True)
class ConfigReport:
    """What serving a file would do, by table."""

    changes: dict[str, list[str]]
    unchanged: list[str]
    warnings: dict[str, list[str]]
    mistakes: list[str]


def check_config(file: str, *, redis_url: str | None, state_dir: str | None) -> ConfigReport:
    """Compare the file with its tables, and with the cluster if that is running."""
    config = read_sections(file)
    state = state_dir_of(config, state_dir)
    served = []
    if url := running_url(redis_url or config.redis, state):
        with reporting_outages():
            served = _served_from(config.file.resolve(), Registry(connect(url)).tables())
    tables, mistakes = check_tables(config, state, {}, served)
    changes = {name: table.changes for name, table in tables.items() if table.changes}
    warnings = {name: table.warnings for name, table in tables.items() if table.warnings}
    for name, checked in tables.items():
        for problem in checked.input_problems():
            mistakes[f"{name} {problem}"] = f"{config.file}: tables.{name}: {problem}"
            if isinstance(problem, MissingColumn):  # A topic's trouble holds no change back.
                changes[name] = []
    known = list(tables)
    for mirror in config.mirrors:
        from headrace.sources.postgres.preview import preview

        try:
            found = preview(mirror)
        except HeadraceError as error:
            mistakes[f"sources.{mirror.name}"] = f"{config.file}: sources.{mirror.name}: {error}"
        else:
            known += found.tables
            mistakes |= {
                each: f"{config.file}: sources.{mirror.name}: {each}" for each in found.mistakes
            }
            changes |= found.changes
            warnings |= {mirror.name: found.warnings} if found.warnings else {}
    for table in served:
        sections = {f"tables.{table.name}", f"sources.{table.name.partition('.')[0]}"}
        if table.name not in known and sections.isdisjoint(mistakes):
            changes[table.name] = ["stop serving it, and keep its files"]
    return ConfigReport(
        changes={name: each for name, each in changes.items() if each},
        unchanged=[name for name in known if name not in changes],
        warnings=warnings,
        mistakes=list(mistakes.values()),
    )


def _served_from(file: Path, tables: Sequence[Registration]) -> list[Registration]:
    """A file that declares none of them is taken for a draft of the one in its folder."""
    beside = [
        table for table in tables if table.config and Path(table.config).parent == file.parent
    ]
    return [table for table in beside if table.config == str(file)] or beside
