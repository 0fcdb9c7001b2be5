"""Flower's Tables page. It only reads, and only from Redis."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flower.app import Flower
from flower.views import BaseHandler
from tornado.template import Loader, Template
from tornado.web import authenticated

from headrace.cluster.problems import cluster_problems, table_problems
from headrace.cluster.rebalance.migration import MigrationProgress
from headrace.cluster.status import Status, StatusReader, migration_of
from headrace.errors import ServiceError
from headrace.wording import describe_seconds, describe_topic

_PAGES = Path(__file__).with_name("pages")


@dataclass(frozen=True)
class _Page:
    """What the templates show. The tables that need attention come first."""

    problems: list[str]
    tables: list[Status] = field(default_factory=list)
    migration: MigrationProgress | None = None


class _Templates(Loader):
    """Flower's templates, with ours before them. `flower/NAME` is one that ours replaces."""

    def resolve_path(self, name: str, parent_path: str | None = None) -> str:
        return name

    def _create_template(self, name: str) -> Template:
        if (ours := _PAGES / name).is_file():
            return Template(ours.read_bytes(), name=name, loader=self)
        return super()._create_template(name.removeprefix("flower/"))


class _TablesView(BaseHandler):  # type: ignore[misc]
    """The whole page, or only the part that it fetches again and again."""

    def initialize(self, reader: StatusReader, template: str) -> None:
        self._reader, self._template = reader, template

    @authenticated
    async def get(self) -> None:
        page = await asyncio.to_thread(_read, self._reader)
        self.render(
            self._template, page=page, seconds=describe_seconds, number=_number, lag=describe_topic
        )


def add_tables_page(flower: Flower, reader: StatusReader) -> None:
    flower.settings["template_loader"] = _Templates(flower.settings["template_path"])
    pages = {"/tables": "tables.html", "/tables/rows": "table_rows.html"}
    routes = [(at, _TablesView, {"reader": reader, "template": name}) for at, name in pages.items()]
    flower.add_handlers(".*", routes)


def _read(reader: StatusReader) -> _Page:
    try:
        status = reader.read()
    except ServiceError as error:
        return _Page([str(error)])
    tables = [table | {"problems": list(table_problems(table))} for table in status["tables"]]
    tables.sort(key=lambda table: (not table["problems"], table["name"]))
    return _Page(list(cluster_problems(status)), tables, migration_of(status))


def _number(value: Any) -> str:
    return "-" if value is None else f"{value:,.0f}"
