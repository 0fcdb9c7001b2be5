"""The names of the files in `_delta_log`, and which versions they can rebuild."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

from headrace.storage.storage import Storage

LOG = "_delta_log"
LAST_CHECKPOINT = f"{LOG}/_last_checkpoint"
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_NAMED_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint\.[0-9a-f-]{36}\.(?:json|parquet)")
_COMMIT = re.compile(r"(\d{20})\.json")


def commit_path(version: int) -> str:
    return f"{LOG}/{version:020}.json"


def checkpoint_path(version: int) -> str:
    return f"{LOG}/{version:020}.checkpoint.parquet"


@dataclass(frozen=True)
class LogListing:
    """The commits and the complete checkpoints that one listing of the log found."""

    commits: list[int]  # Ascending.
    checkpoints: dict[int, list[str]]  # The paths of the parts of each complete one.

    @classmethod
    def read(cls, storage: Storage) -> Self:
        commits = []
        parts: dict[tuple[int, int], list[str]] = defaultdict(list)
        for name in storage.names(LOG):
            if commit := _COMMIT.fullmatch(name):
                commits.append(int(commit[1]))
            elif part := _CHECKPOINT.fullmatch(name):
                count = int(part[2] or 1)
                earlier = parts[int(part[1]), count] if count > 1 else []
                parts[int(part[1]), count] = [*earlier, f"{LOG}/{name}"]
            elif named := _NAMED_CHECKPOINT.fullmatch(name):
                parts[int(named[1]), 1] = [f"{LOG}/{name}"]
        complete = {
            version: paths for (version, count), paths in parts.items() if len(paths) == count
        }
        return cls(commits, complete)

    @property
    def latest(self) -> int | None:
        return max([*self.commits[-1:], *self.checkpoints], default=None)

    @property
    def oldest(self) -> int:
        """The first version from which the log is unbroken. A stalled writer can leave strays."""
        start = len(self.commits) - 1
        while start > 0 and self.commits[start - 1] == self.commits[start] - 1:
            start -= 1
        first = self.commits[start] if self.commits else self.latest or 0
        return first and min((found for found in self.checkpoints if found >= first - 1), default=0)

    def checkpoint_for(self, version: int) -> int | None:
        return max((found for found in self.checkpoints if found <= version), default=None)
