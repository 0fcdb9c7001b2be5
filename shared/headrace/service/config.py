"""`headrace.toml`: the tables of a cluster, and how it runs."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.cluster.core import names
from headrace.cluster.core.settings import GROUPS_MAX
from headrace.cluster.core.sinks import Sink
from headrace.declaration import FORMATS, Declaration, remembered_options
from headrace.errors import InvalidUsage, did_you_mean
from headrace.options import Options, duration, parse_argument, parse_options, size
from headrace.storage.storage import resolve
from headrace.table.core.subscriptions import check_name

_TEXTS = (str, list)
_TOP = {
    "redis": str,
    "state_dir": str,
    "groups": int,
    "flower": dict,
    "tables": dict,
    "subscriptions": dict,
}
_KEYWORDS = {"since": str, "before_images": bool, "memory_quota": str, "syncpoint_interval": str}
_SINK: dict[str, object] = {"tables": _TEXTS, "broker": str, "exchange": str, "queue": str}
_SINK |= {"format": str, "max_queued": int, **_KEYWORDS}
_FLOWER = {"enabled": bool, "address": str, "port": int}
_TABLE: dict[str, object] = {
    "path": str,
    "key": _TEXTS,
    "sequence": _TEXTS,
    "partition_by": _TEXTS,
    "shards": int,
}
_TABLE |= {"deletion_vectors": bool, "types": dict, "options": dict}
_TABLE |= {"landing": _TEXTS, "glob": str, "format": str, "delete_when": str}
_WORDS = {str: "text in quotes", int: "a whole number", bool: "true or false", dict: "a table"}
_KEYS_OF_FLAGS = {"--set": "options", "--type": "types", "--partition-by": "partition_by"}
_BROKER = re.compile(r"(rediss?|(py)?amqps?)://([^/]*@)?([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/|$)")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_NAME = re.compile(r"\w[\w.-]{0,99}")


@dataclass(frozen=True, kw_only=True)
class TableConfig:
    name: str
    path: str
    flags: Declaration
    landing: list[str]
    glob: str | None


@dataclass(frozen=True, kw_only=True)
class Config:
    file: Path
    redis: str | None
    state_dir: str | None
    groups: int | None
    flower: Mapping[str, Any]
    tables: list[TableConfig]
    sinks: list[Sink]


def read_config(name: str) -> Config:
    """Paths in it are relative to the file."""
    file = Path(name)
    try:
        top = _Section(file, "", tomllib.loads(file.read_text("utf-8-sig")), _TOP)
    except FileNotFoundError:
        raise InvalidUsage(
            f'There is no {file}; create it with [tables.orders], path = "lake/orders" and '
            'key = ["id"], a line each.'
        ) from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InvalidUsage(f"{file} is not valid TOML: {error}.") from None
    declared = top.inner("tables", dict.fromkeys(top.get("tables") or (), dict))
    tables = [_read_table(name, declared.inner(name, _TABLE)) for name in declared.values]
    if not tables:
        raise top.mistake("tables", "is missing; add a section such as [tables.orders].")
    sinks = top.inner("subscriptions", dict.fromkeys(top.get("subscriptions") or (), dict))
    flower = top.inner("flower", _FLOWER)
    flower.check_range("port", 65_535)
    top.check_range("groups", GROUPS_MAX)
    return Config(
        file=file,
        redis=top.get("redis"),
        state_dir=top.get("state_dir") and top.located(top.get("state_dir")),
        groups=top.get("groups"),
        flower={key: flower.get(key) for key in flower.values},
        tables=tables,
        sinks=[_read_sink(name, sinks.inner(name, _SINK), tables) for name in sinks.values],
    )


def nearby_config() -> Config | None:
    """Return the working folder's file, for a command that was not told enough."""
    with suppress(InvalidUsage, OSError):
        return read_config("headrace.toml")
    return None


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
            r"(?<![\w/-])--[a-z-]+", lambda m: _KEYS_OF_FLAGS.get(m[0], m[0][2:]), text
        )
        raise InvalidUsage(f"{file}: {key}: {message}") from None


class _Section:
    def __init__(
        self, file: Path, prefix: str, values: dict[str, Any], known: Mapping[str, Any]
    ) -> None:
        self.file, self.prefix, self.values = file, prefix, values
        for key, value in values.items():
            if key not in known:
                raise self.mistake(key, f"is not a setting; {_suggestion(key, known)}")
            is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
            kind = str if known[key] is _TEXTS else known[key]
            if type(value) is not kind and not (is_texts and known[key] is _TEXTS):
                raise self.mistake(key, f"must be {_WORDS.get(known[key], 'a list of texts')}.")

    def inner(self, key: str, known: Mapping[str, Any]) -> "_Section":
        return _Section(self.file, f"{self.prefix}{key}.", self.values.get(key, {}), known)

    def get(self, key: str) -> Any:
        return self._expanded(key, self.values.get(key))

    def texts(self, key: str) -> list[str] | None:
        found: str | list[str] | None = self.get(key)
        return [found] if isinstance(found, str) else found

    def located(self, path: str) -> str:
        return path if "://" in path else str(self.file.parent / os.path.expanduser(path))

    def check_range(self, key: str, most: int) -> None:
        if not 1 <= self.values.get(key, 1) <= most:
            raise self.mistake(key, f"must be from 1 to {most:,}.")

    def mistake(self, key: str, complaint: str) -> InvalidUsage:
        return InvalidUsage(f"{self.file}: {self.prefix}{key} {complaint}")

    def _expanded(self, key: str, value: Any) -> Any:
        def variable(found: re.Match[str]) -> str:
            if found[1] not in os.environ:
                raise self.mistake(key, f"needs the environment variable {found[1]}; set it.")
            return os.environ[found[1]]

        if isinstance(value, list):
            return [self._expanded(key, item) for item in value]
        if isinstance(value, dict) and key not in ("tables", "subscriptions"):
            return {name: self._expanded(f"{key}.{name}", item) for name, item in value.items()}
        return _VARIABLE.sub(variable, value) if isinstance(value, str) else value


def _read_table(name: str, section: _Section) -> TableConfig:
    if not _NAME.fullmatch(name):
        raise InvalidUsage(
            f"{section.file}: tables.{name} is not a usable name; use letters, digits and _-."
        )
    if not section.get("path"):
        raise section.mistake("path", f'is missing; add one, such as path = "lake/{name}".')
    options = section.get("options") or {}
    if (chosen := section.get("format") or "auto") not in FORMATS:
        raise section.mistake("format", f"is not a format; {_suggestion(chosen, FORMATS)}")
    options |= remembered_options(chosen, section.get("delete_when") or None)
    for option, value in options.items():
        with blaming(section.file, f"{section.prefix}options.{option}"):
            parse_options({option: value})
    flags = Declaration(
        key=section.texts("key"),
        sequence=section.texts("sequence"),
        partition_by=section.texts("partition_by"),
        shards=section.get("shards"),
        types={column: str(kind) for column, kind in (section.get("types") or {}).items()},
        options=options,
        format=chosen,
        deletion_vectors=section.get("deletion_vectors"),
    )
    return TableConfig(
        name=name,
        path=section.located(section.get("path")),
        flags=flags,
        landing=[section.located(folder) for folder in section.texts("landing") or ()],
        glob=section.get("glob"),
    )


def _read_sink(name: str, section: _Section, tables: list[TableConfig]) -> Sink:
    paths = {table.name: resolve(table.path) for table in tables}
    if not (followed := section.texts("tables")):
        raise section.mistake("tables", f'is missing; add one, such as tables = ["{min(paths)}"].')
    for key, given, known in [
        *(("tables", table, paths) for table in followed),
        ("format", section.get("format") or "json", ["json", "debezium"]),
        ("since", section.get("since") or "snapshot", ["snapshot", "latest"]),
    ]:
        if given not in known:
            raise section.mistake(key, f"cannot be {given!r}; {_suggestion(given, known)}")
    section.check_range("max_queued", 1_000_000)
    keywords = {key: section.get(key) for key in _KEYWORDS if key in section.values}
    with blaming(section.file, f"subscriptions.{name}"):
        check_name(name)
        parse_argument("memory_quota", keywords.get("memory_quota", 1), size)
        parse_argument("syncpoint_interval", keywords.get("syncpoint_interval", 1), duration)
    if (broker := section.get("broker")) and not _BROKER.match(broker):
        raise section.mistake("broker", "must be a URL such as redis://HOST:6379/0 or amqp://HOST.")
    queue = section.get("queue") or name
    if queue.startswith(names.RESERVED_PREFIXES):
        raise section.mistake(
            "queue", f"cannot be {queue!r}, which the cluster uses; choose another."
        )
    return Sink(
        name=name,
        tables={table: paths[table] for table in followed},
        exchange=section.get("exchange") or name,
        queue=queue,
        **{
            key: section.get(key)
            for key in ("broker", "format", "max_queued")
            if key in section.values
        },
        keywords=keywords,
    )


def _suggestion(given: str, known: Any) -> str:
    if known is _TABLE and given in vars(Options()):
        return did_you_mean(given, known) or f"it is an option, so write options.{given}."
    return did_you_mean(given, known) or f"use one of {', '.join(known)}."
