"""Which part of the key index has a file's rows.

A file stays in the index of the shard that it was written for, even after a reshard. So a reshard
moves no entry: a look-up also asks the earlier shards that had the key, until their files are gone.
Other programs' files are indexed by the shards of the table's first sharding.
"""

import re
from typing import NamedTuple

from headrace.table.core.definition import Definition
from headrace.table.core.layout import sharding_and_shard
from headrace.table.core.view import TableView

FOLDER_NAME = re.compile(r"shard\d+(?:-(?P<mark>[0-9a-f]+))?")


class Scope(NamedTuple):
    """A shard, of the sharding with some number. Another program's file has None for its shard."""

    sharding: int
    shard: int | None

    @classmethod
    def of(cls, view: TableView, path: str) -> "Scope":
        return cls(*sharding_and_shard(path, [each.mark for each in view.definition.shardings]))

    @classmethod
    def current(cls, definition: Definition, shard: int) -> "Scope":
        return cls(definition.sharding.number, shard)

    def holds(self, view: TableView, path: str) -> bool:
        return Scope.of(view, path) in (self, (self.sharding, None))

    def folder_name(self, definition: Definition) -> str:
        mark = definition.shardings[self.sharding].mark
        return f"shard{self.shard}-{mark}" if self.sharding else f"shard{self.shard}"


def is_foreign(view: TableView, path: str) -> bool:
    return Scope.of(view, path).shard is None
