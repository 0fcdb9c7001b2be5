"""Changing a table's options, in a commit that every writer follows."""

from collections.abc import Mapping
from typing import Any

from headrace.delta.protocol import CHANGE_DATA_FEED, is_active
from headrace.table.core.view import TableView


def set_options(view: TableView, options: Mapping[str, Any]) -> None:
    """The options are parsed. Those that another process sets at the same time also hold."""

    def attempt() -> bool | None:
        definition, settings = view.definition.with_options(options), {}
        has_feed = is_active(view.snapshot, "changeDataFeed", CHANGE_DATA_FEED)
        if view.version is not None and options.get("change_data_feed", has_feed) != has_feed:
            settings[CHANGE_DATA_FEED] = str(not has_feed).lower()
        if not settings and definition == view.definition:
            return True
        return view.commit("SET TBLPROPERTIES", settings=settings, definition=definition) or None

    view.until_committed(attempt)
