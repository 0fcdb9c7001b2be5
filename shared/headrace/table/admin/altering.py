"""Changing a table's options, in a commit that every writer follows."""

from collections.abc import Mapping
from typing import Any

from headrace.delta.protocol import CHANGE_DATA_FEED, is_active
from headrace.table.core.view import TableStore


def set_options(store: TableStore, options: Mapping[str, Any]) -> None:
    """The options are parsed. Those that another process sets at the same time also hold."""

    def attempt() -> bool | None:
        definition, settings = store.definition.with_options(options), {}
        has_feed = is_active(store.snapshot, "changeDataFeed", CHANGE_DATA_FEED)
        if store.version is not None and options.get("change_data_feed", has_feed) != has_feed:
            settings[CHANGE_DATA_FEED] = str(not has_feed).lower()
        if not settings and definition == store.definition:
            return True
        return store.commit("SET TBLPROPERTIES", settings=settings, definition=definition) or None

    store.until_committed(attempt)
