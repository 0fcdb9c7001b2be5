"""What became of each logged file. It commits with the file's rows, in a journal of its source."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import pyarrow as pa

from headrace.storage.backend import FileEntry


class FileStatus(StrEnum):
    """What has become of a logged file."""

    WAITING = "waiting"
    LOADED = "loaded"
    SKIPPED = "skipped"
    REJECTED = "rejected"


@dataclass(slots=True)
class Logged:
    """A file of the seen log. The counts are of all its commits, the last of them `version`."""

    entry: FileEntry
    batch: int
    number: int
    fate: FileStatus = FileStatus.WAITING
    rows: int = 0
    rejected: int = 0
    version: int | None = None
    reason: str | None = None

    @property
    def has_only_rejects(self) -> bool:
        return bool(self.rejected and not self.rows)

    def followed_by(self, later: "Logged") -> "Logged":
        """Each group reads the file for itself. If any had to set it aside, that stands."""
        is_aside = self.fate in (FileStatus.SKIPPED, FileStatus.REJECTED)
        return replace(later, fate=self.fate, reason=self.reason) if is_aside else later


# The batch comes first because it is the journal's stamp: a compaction of the seen log takes over
# the outcomes of its batches, and the journal then drops them.
_NUMBERS = ("batch", "number", "rows", "rejected", "version")
_ENTRY = {"path": pa.binary(), "size": pa.int64(), "modified_ns": pa.int64(), "etag": pa.string()}
_SCHEMA = pa.schema(
    dict.fromkeys(_NUMBERS, pa.int64()) | {"fate": pa.string(), "reason": pa.string()} | _ENTRY
)


def to_records(files: Sequence[Logged]) -> pa.Table:
    columns = [[getattr(file, name) for file in files] for name in _NUMBERS]
    columns.append([file.fate.value for file in files])
    columns.append(
        [f.reason and f.reason.encode(errors="backslashreplace").decode() for f in files]
    )
    # A file's name need not be UTF-8.
    columns.append([file.entry.path.encode(errors="surrogateescape") for file in files])
    columns += [[getattr(file.entry, name) for file in files] for name in list(_ENTRY)[1:]]
    return pa.table(columns, schema=_SCHEMA)


def from_records(records: pa.Table) -> Iterator[Logged]:
    fates = {fate.value: fate for fate in FileStatus}
    columns = (records[name].to_pylist() for name in _SCHEMA.names)
    for batch, number, rows, rejected, version, fate, reason, path, *rest in zip(
        *columns, strict=True
    ):
        entry = FileEntry(path.decode(errors="surrogateescape"), *rest)
        yield Logged(entry, batch, number, fates[fate], rows, rejected, version, reason)
