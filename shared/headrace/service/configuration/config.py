"""`headrace.toml`: the tables of a cluster, and how it runs."""

import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from headrace.cluster.core import names
from headrace.cluster.core.sinks import Sink
from headrace.cluster.core.transport.settings import DEFAULT_STATE_DIR
from headrace.declaration import (
    FORMATS,
    MODES,
    Declaration,
    DeclaredMerging,
    DeclaredShaping,
    remembered_options,
)
from headrace.errors import InvalidUsage, did_you_mean
from headrace.options import duration, parse_argument, parse_options, size
from headrace.service.configuration.sections import (
    FlowerSection,
    FolderSection,
    Heading,
    MirroredSection,
    SourceSection,
    SubscriptionSection,
    TableSection,
    Texts,
    TopicSection,
    TopSection,
    suggestion,
)
from headrace.sources.kafka.settings import Topic, declare_topic, is_topic
from headrace.sources.postgres.settings import Mirror, TableName, check_driver, declare_mirror
from headrace.storage.storage import is_within, resolve
from headrace.table.core.subscriptions import check_name

_KEYS_OF_FLAGS = {"--set": "options", "--type": "types", "--partition-by": "partition_by"}
_KEYS_OF_FLAGS |= {"--scd2-ignore": "scd2_ignore", "--sequence-group": "sequence_groups"}
_BROKER = re.compile(r"(rediss?|(py)?amqps?)://([^/]*@)?([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/|$)")
_REBALANCE_SECONDS_MIN, _REBALANCE_SECONDS_MAX = 4, 1800
_NAME = re.compile(r"\w[\w.-]{0,99}")


@dataclass(frozen=True, kw_only=True)
class TableConfig:
    """A declared table, with the folders and the topics that feed it."""

    name: str
    path: str
    flags: Declaration
    landing: list[str]
    glob: str | None
    modes: dict[str, str]  # Of those landing folders that are given one.
    topics: tuple[Topic, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Config:
    """All that a file declares, checked, with its paths and variables filled in."""

    file: Path
    redis: str | None
    state_dir: str | None
    groups: int | None
    flower: FlowerSection
    tables: list[TableConfig]
    mirrors: list[Mirror]
    sinks: list[Sink]
    rebalance_seconds: float | None  # The interval of `auto_rebalance`, if that is on.
    mistakes: dict[str, str]  # Of the sections that are left out.


def read_config(name: str) -> Config:
    """Raise at the file's first mistake."""
    if (config := read_sections(name)).mistakes:
        raise InvalidUsage(next(iter(config.mistakes.values())))
    return config


def read_sections(name: str) -> Config:
    """Raise only for a mistake that is not within one section. Paths are relative to the file."""
    file = Path(name)
    try:
        values = tomllib.loads(file.read_text("utf-8-sig"))
    except FileNotFoundError:
        raise InvalidUsage(
            f'There is no {file}; create it with [tables.orders], path = "lake/orders" and '
            'key = ["id"], a line each.'
        ) from None
    except OSError as error:
        raise InvalidUsage(f"Cannot read {file}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InvalidUsage(f"{file} is not valid TOML: {error}.") from None
    at = Heading(file)
    top = at.read(TopSection, values)
    if not (top.tables or top.sources):
        raise at.mistake("tables", "is missing; add a section such as [tables.orders].")
    with blaming(file, "rebalance_interval"):
        seconds = parse_argument("It", top.rebalance_interval, duration)
        if not _REBALANCE_SECONDS_MIN <= seconds <= _REBALANCE_SECONDS_MAX:
            raise InvalidUsage("It must be from 4s to 30m.")
    tables, sinks, mistakes = [], [], dict[str, str]()
    for named in top.tables.items():
        with _noting(mistakes, f"tables.{named[0]}"):
            tables.append(_table(*at.inner("tables").read_named(TableSection, *named)))
    mirrors: list[Mirror] = []
    sources = at.inner("sources")
    for named in top.sources.items():
        with _noting(mistakes, f"sources.{named[0]}"):
            if is_topic(sources.url_in(*named)):
                fed = sources.read_named(TopicSection, *named)
                tables = _with_topic(*fed, tables, top.tables.keys())
            else:
                mirrors.append(_mirror(*sources.read_named(SourceSection, *named), mirrors))
    for table, mirror in product(tables, mirrors):
        with _noting(mistakes, section_name := f"tables.{table.name}"):
            if _is_in_the_way(resolve(table.path), mirror):
                raise at.mistake(
                    f"{section_name}.path",
                    f"overlaps that of the source {mirror.name}; give each its own folder.",
                )
    tables = [table for table in tables if f"tables.{table.name}" not in mistakes]
    for named in top.subscriptions.items():
        with _noting(mistakes, f"subscriptions.{named[0]}"):
            section = at.inner("subscriptions").read_named(SubscriptionSection, *named)
            sinks.append(_sink(*section, tables, mirrors, top.tables.keys()))
    return Config(
        file=file,
        redis=top.redis,
        state_dir=top.state_dir and at.located(top.state_dir),
        groups=top.groups,
        flower=at.inner("flower").read(FlowerSection, top.flower),
        tables=tables,
        mirrors=mirrors,
        sinks=sinks,
        rebalance_seconds=seconds if top.auto_rebalance else None,
        mistakes=mistakes,
    )


def nearby_config() -> Config | None:
    """Return the working folder's file, for a command that was not told enough."""
    with suppress(InvalidUsage):
        return read_sections("headrace.toml")
    return None


def nearby_mirror_url(location: str) -> str | None:
    """The working folder's file may have the password, which a mirrored table does not keep."""
    mirrors = config.mirrors if (config := nearby_config()) else []
    return next((each.url for each in mirrors if is_within(location, each.lake)), None)


def state_dir_of(config: Config, given: str | None) -> Path:
    default = config.file.parent / DEFAULT_STATE_DIR
    return Path(given or config.state_dir or default).absolute()


def _is_in_the_way(location: str, mirror: Mirror) -> bool:
    """A table may lie in a lake, but not where the mirror would put one of its own."""
    names = location.removeprefix(mirror.lake).split("/")[1:3]
    is_taken = len(names) == 2 and mirror.selects(TableName(*names))
    return is_within(mirror.lake, location) or (is_within(location, mirror.lake) and is_taken)


def overlap(one: str, other: str) -> bool:
    return is_within(one, other) or is_within(other, one)


@contextmanager
def blaming(file: Path, key: str) -> Iterator[None]:
    """Word a mistake, which the commands' code finds, in the file's terms."""
    try:
        yield
    except InvalidUsage as error:
        text = (
            str(error).replace("the flag", "that").replace("name its key with --key", "add a key")
        )
        message = re.sub(
            r"(?<![\w/-])--[a-z2-]+", lambda m: _KEYS_OF_FLAGS.get(m[0], m[0][2:]), text
        )
        raise InvalidUsage(f"{file}: {key}: {message}") from None


@contextmanager
def _noting(mistakes: dict[str, str], section: str) -> Iterator[None]:
    try:
        yield
    except InvalidUsage as error:
        mistakes[section] = str(error)


def _table(name: str, at: Heading, section: TableSection) -> TableConfig:
    if not _NAME.fullmatch(name):
        raise InvalidUsage(
            f"{at.file}: tables.{name} is not a usable name; use letters, digits and _-."
        )
    if not section.path:
        raise at.mistake("path", f'is missing; add one, such as path = "lake/{name}".')
    if (chosen := section.format or "auto") not in FORMATS:
        raise at.mistake("format", f"is not a format; {suggestion(chosen, FORMATS)}")
    flags = replace(
        _declaration(at, section, remembered_options(chosen, section.delete_when or None)),
        key=_listed(section.key),
        sequence=_listed(section.sequence),
        format=chosen,
        merging=DeclaredMerging(
            **_given(section, "scd2", "scd2_ignore", "aggregate", "sequence_groups")
        ),
        mode=section.mode,
    )
    folders = list(_folders(at, section))
    if any(is_topic(folder.path) for folder in folders):
        raise at.mistake(
            "landing", f"cannot have a topic; add a section [sources.{name}] with its url."
        )
    return TableConfig(
        name=name,
        path=at.located(section.path),
        flags=flags,
        landing=[at.located(folder.path) for folder in folders],
        glob=section.glob,
        modes={at.located(f.path): mode for f in folders if (mode := f.mode or section.mode)},
    )


def _declaration(at: Heading, section: MirroredSection, more: Mapping[str, str]) -> Declaration:
    for option, value in (options := {**section.options, **more}).items():
        with blaming(at.file, f"{at.prefix}options.{option}"):
            parse_options({option: value})
    return Declaration(
        partition_by=_listed(section.partition_by),
        shards=section.shards,
        types={column: str(kind) for column, kind in section.types.items()},
        options=options,
        deletion_vectors=section.deletion_vectors,
        shaping=DeclaredShaping(**_given(section, "rename", "derive", "where", "hash", "drop")),
        merging=DeclaredMerging(**_given(section, "scd2", "scd2_ignore")),
    )


def _mirror(name: str, at: Heading, section: SourceSection, others: list[Mirror]) -> Mirror:
    if not _NAME.fullmatch(name) or "." in name:
        raise InvalidUsage(
            f"{at.file}: sources.{name} is not a usable name; use letters, digits and _-."
        )
    if not section.url:
        raise at.mistake("url", 'is missing; add one, such as url = "postgresql://USER@HOST/DB".')
    if not section.path:
        raise at.mistake("path", 'is missing; add the lake\'s folder, such as path = "lake".')
    declarations = {}
    for named in section.per_table.items():
        pattern, inner, table = at.inner("per_table").read_named(MirroredSection, *named)
        declarations[pattern] = _declaration(inner, table, {})
    with blaming(at.file, f"sources.{name}"):
        mirror = declare_mirror(
            section.url,
            at.located(section.path),
            name=name,
            declarations=declarations,
            **_given(section, "tables", "publication", "max_retained_log"),
        )
        check_driver()
    for other in others:
        if overlap(other.lake, mirror.lake):
            raise at.mistake("path", f"overlaps that of {other.name}; give each its own folder.")
    return mirror


def _with_topic(
    name: str, at: Heading, section: TopicSection, tables: list[TableConfig], named: Collection[str]
) -> list[TableConfig]:
    """Return the tables, with those that a topic feeds changed."""
    if not (fed := _listed(section.tables) or [name] * (name in named)):
        example = min(named, default="NAME")
        raise at.mistake(
            "tables", f'is missing; name those that it feeds, as in tables = ["{example}"].'
        )
    for table in (table for table in fed if table not in named):
        fix = did_you_mean(table, named) or f"add a section [tables.{table}]."
        raise at.mistake("tables", f"cannot have {table!r}; {fix}")
    _check_mode(at, section.mode)
    options = _given(section, "schema_registry", "start_from")

    def with_topic(table: TableConfig) -> TableConfig:
        with blaming(at.file, f"sources.{name}"):
            topic = declare_topic(section.url, mode=section.mode, format=table.flags.format)
            parsed, own = parse_options(options), parse_options(table.flags.options)
            if topic.name in (other.name for other in table.topics):
                raise InvalidUsage(
                    f"{table.name} reads a topic {topic.name!r} already; take one out."
                )
            for option in (each for each, value in parsed.items() if own.get(each, value) != value):
                raise InvalidUsage(
                    f"{table.name} has another {option} already, and can have only one."
                )
        flags = replace(table.flags, options=table.flags.options | options)
        return replace(table, flags=flags, topics=(*table.topics, topic))

    return [with_topic(table) if table.name in fed else table for table in tables]


def _folders(at: Heading, section: TableSection) -> Iterator[FolderSection]:
    _check_mode(at, section.mode)
    for given in [section.landing] if isinstance(section.landing, str) else section.landing or ():
        if isinstance(given, str):
            yield FolderSection(path=given)
            continue
        if not (folder := at.inner("landing").read(FolderSection, given)).path:
            raise at.mistake("landing.path", 'is missing; write { path = "in", mode = "patch" }.')
        _check_mode(at.inner("landing"), folder.mode)
        yield folder


def _check_mode(at: Heading, mode: str | None) -> None:
    if mode is not None and mode not in MODES:
        raise at.mistake("mode", f"cannot be {mode!r}; {suggestion(mode, MODES)}")


def _sink(
    name: str,
    at: Heading,
    section: SubscriptionSection,
    tables: list[TableConfig],
    mirrors: list[Mirror],
    named: Collection[str],
) -> Sink:
    paths = {table.name: resolve(table.path) for table in tables}
    if not (followed := _listed(section.tables)):
        example = min(named, default="SOURCE.SCHEMA.TABLE")
        raise at.mistake("tables", f'is missing; add one, such as tables = ["{example}"].')
    for table, mirror in product(followed, mirrors):
        source, *parts = table.split(".", 2)
        if source == mirror.name and parts[1:] and mirror.selects(own := TableName(*parts)):
            paths[table], named = mirror.location_of(own), [*named, table]
    for key, given, known in [
        *(("tables", table, list(named)) for table in followed),
        ("format", section.format or "json", ["json", "debezium"]),
        ("since", section.since or "snapshot", ["snapshot", "latest"]),
    ]:
        if given not in known:
            raise at.mistake(key, f"cannot be {given!r}; {suggestion(given, known)}")
    if faulty := [table for table in followed if table not in paths]:
        raise at.mistake("tables", f"has {faulty[0]!r}, whose own section has a mistake.")
    keywords = _given(section, "since", "before_images", "memory_quota", "syncpoint_interval")
    with blaming(at.file, f"subscriptions.{name}"):
        check_name(name)
        parse_argument("memory_quota", keywords.get("memory_quota", 1), size)
        parse_argument("syncpoint_interval", keywords.get("syncpoint_interval", 1), duration)
    if section.broker and not _BROKER.match(section.broker):
        raise at.mistake("broker", "must be a URL such as redis://HOST:6379/0 or amqp://HOST.")
    queue = section.queue or name
    if queue.startswith(names.RESERVED_PREFIXES):
        raise at.mistake("queue", f"cannot be {queue!r}, which the cluster uses; choose another.")
    return Sink(
        name=name,
        tables={table: paths[table] for table in followed},
        exchange=section.exchange or name,
        queue=queue,
        keywords=keywords,
        **_given(section, "broker", "format", "max_queued"),
    )


def _listed(texts: Texts | None) -> list[str] | None:
    return [texts] if isinstance(texts, str) else texts


def _given(section: object, *keys: str) -> dict[str, Any]:
    return {key: value for key in keys if (value := getattr(section, key)) is not None}
