"""The sections of `headrace.toml`: their keys and types, and how one is checked."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, inspect

from headrace.cluster.core.transport.settings import GROUPS_MAX
from headrace.errors import InvalidUsage, did_you_mean
from headrace.options import Options

Section = TypeVar("Section", bound=Struct)
Texts = str | list[str]  # One text stands for a list of one.

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_WORDS: dict[type, str] = {
    inspect.StrType: "text in quotes",
    inspect.IntType: "a whole number",
    inspect.BoolType: "true or false",
    inspect.DictType: "a table",
    inspect.ListType: "a list of texts",
}


class TopSection(Struct, frozen=True):
    """The keys before any header. Its four tables are sections, which are checked in turn."""

    redis: str | None = None
    state_dir: str | None = None
    groups: Annotated[int, Meta(ge=1, le=GROUPS_MAX)] | None = None
    auto_rebalance: bool = False
    rebalance_interval: str = "2m"
    flower: dict[str, Any] = {}
    tables: dict[str, Any] = {}
    sources: dict[str, Any] = {}
    subscriptions: dict[str, Any] = {}


class FlowerSection(Struct, frozen=True):
    """The keys of `[flower]`."""

    enabled: bool = True
    address: str | None = None
    port: Annotated[int, Meta(ge=1, le=65_535)] | None = None


class MirroredSection(Struct, frozen=True):
    """The keys of `[sources.NAME.per_table.PATTERN]`, which any table may have."""

    partition_by: Texts | None = None
    shards: int | None = None
    deletion_vectors: bool | None = None
    types: dict[str, Any] = {}
    options: dict[str, Any] = {}
    rename: dict[str, Any] | None = None
    derive: dict[str, Any] | None = None
    where: str | None = None
    hash: Texts | None = None
    drop: Texts | None = None
    scd2: bool | None = None
    scd2_ignore: Texts | None = None


class TableSection(MirroredSection, frozen=True):
    """The keys of `[tables.NAME]`."""

    path: str = ""
    key: Texts | None = None
    sequence: Texts | None = None
    landing: str | list[str | dict[str, Any]] | None = None
    glob: str | None = None
    format: str = ""
    delete_when: str = ""
    mode: str | None = None
    aggregate: dict[str, Any] | None = None
    sequence_groups: dict[str, Any] | None = None


class SourceSection(Struct, frozen=True):
    """The keys of a `[sources.NAME]` whose URL is a database's."""

    url: str = ""
    path: str = ""
    tables: Texts | None = None
    publication: str | None = None
    max_retained_log: str | None = None
    per_table: dict[str, Any] = {}


class TopicSection(Struct, frozen=True):
    """The keys of a `[sources.NAME]` whose URL is a topic's. The last two are options."""

    url: str = ""
    tables: Texts | None = None
    mode: str | None = None
    schema_registry: str | None = None
    start_from: str | None = None


class FolderSection(Struct, frozen=True):
    """The keys of a landing folder that is given as a table."""

    path: str = ""
    mode: str | None = None


class SubscriptionSection(Struct, frozen=True):
    """The keys of `[subscriptions.NAME]`. The last four are keywords of `subscribe`."""

    tables: Texts | None = None
    broker: str | None = None
    exchange: str = ""
    queue: str = ""
    format: str | None = None
    max_queued: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    since: str | None = None
    before_images: bool | None = None
    memory_quota: str | None = None
    syncpoint_interval: str | None = None


@dataclass(frozen=True)
class Heading:
    """Where a section is: its file, and the keys that lead to it. It words the mistakes there."""

    file: Path
    prefix: str = ""

    def inner(self, key: str) -> "Heading":
        return Heading(self.file, f"{self.prefix}{key}.")

    def mistake(self, key: str, complaint: str) -> InvalidUsage:
        return InvalidUsage(f"{self.file}: {self.prefix}{key} {complaint}")

    def located(self, path: str) -> str:
        return path if "://" in path else str(self.file.parent / os.path.expanduser(path))

    def read(self, section: type[Section], values: Mapping[str, Any]) -> Section:
        """Check a section's values, and fill in their `${VARIABLES}`."""
        types = {field.name: field.type for field in msgspec.structs.fields(section)}
        # Key by key, because msgspec names the key at fault only within its own message.
        for key, value in values.items():
            if key not in types:
                fix = suggestion(key, types)
                if issubclass(section, MirroredSection) and key in vars(Options()):
                    fix = did_you_mean(key, types) or f"it is an option, so write options.{key}."
                raise self.mistake(key, f"is not a setting; {fix}")
            self._check(key, value, types[key])
        filled = {
            key: value if section is TopSection and type(value) is dict else self._fill(key, value)
            for key, value in values.items()
        }
        return section(**filled)

    def read_named(
        self, section: type[Section], name: str, values: Any
    ) -> tuple[str, "Heading", Section]:
        """Read a section that the user has named, such as a table's."""
        self._check(name, values, dict)
        return name, self.inner(name), self.inner(name).read(section, values)

    def url_in(self, name: str, values: Any) -> object:
        """Return a section's `url`, which says what kind of section it is."""
        return self.inner(name)._fill("url", values.get("url")) if type(values) is dict else None

    def _check(self, key: str, value: object, annotation: Any) -> None:
        try:
            msgspec.convert(value, annotation)
        except msgspec.ValidationError:
            kind = inspect.type_info(annotation)
            *_, kind = (each for each in getattr(kind, "types", [kind]) if type(each) in _WORDS)
            if isinstance(kind, inspect.IntType) and type(value) is int:
                raise self.mistake(key, f"must be from {kind.ge} to {kind.le:,}.") from None
            raise self.mistake(key, f"must be {_WORDS[type(kind)]}.") from None

    def _fill(self, key: str, value: object) -> object:
        def variable(found: re.Match[str]) -> str:
            if found[1] not in os.environ:
                raise self.mistake(key, f"needs the environment variable {found[1]}; set it.")
            return os.environ[found[1]]

        if isinstance(value, list):
            return [self._fill(key, item) for item in value]
        if isinstance(value, dict):
            return {name: self._fill(f"{key}.{name}", item) for name, item in value.items()}
        return _VARIABLE.sub(variable, value) if isinstance(value, str) else value


def suggestion(given: str, known: Collection[str]) -> str:
    return did_you_mean(given, known) or f"use one of {', '.join(known)}."
