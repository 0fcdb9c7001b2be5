"""Every failure that Headrace raises on purpose, grouped by what the caller should do next."""

import difflib
import re
from collections.abc import Iterable

# Arrow passes on the failures of its threads, and of the libraries beneath it, only as text.
_NO_MEMORY = re.compile(
    r"bad_alloc|alloc of size|(out of|not enough|allocate) memory|allocation_failed|init failed"
    r"|failed to launch worker thread",
    re.IGNORECASE,
)
_TERABYTES = re.compile(r"of size \d{13}")  # Only a damaged length asks for so much.


class HeadraceError(Exception):
    """The base of all Headrace's errors. The message names the cause and the fix."""


class InvalidUsage(HeadraceError):
    """An argument, flag or option is wrong. Correct the call."""


class InvalidInput(HeadraceError):
    """The rows are at fault, and nothing was written. Correct them and send them again."""


class MissingColumn(InvalidInput):
    """The rows lack a key or sequence column."""


class BadRows(InvalidInput):
    """Some rows have a null key, a null sequence or a value that does not fit its column."""


class UnreadableFile(InvalidInput):
    """An input file is damaged, or is not in the format that it claims."""


class IdempotencyConflict(InvalidInput):
    """An idempotency key was used before, with other content."""


class TableNotFound(HeadraceError):
    """There is no Headrace table at this location."""


class TableExists(HeadraceError):
    """There is already a table at this location."""


class VersionNotFound(HeadraceError):
    """The table does not have this version yet, or no longer has it."""


class HistoryExpired(VersionNotFound):
    """Vacuum has taken changes that a subscription needs. Start again from a snapshot."""


class UnsupportedTable(HeadraceError):
    """The table uses a Delta feature or a stored format that this release cannot honour."""


class CorruptTable(HeadraceError):
    """The table's files contradict each other. Retrying does not help."""


class DuplicateKeys(CorruptTable):
    """Another program has written a second row for a key."""


class StorageError(HeadraceError):
    """Storage failed or refused a request. Retrying may help."""


class FetchFailed(StorageError):
    """A fetcher's exception, which is its `__cause__`, with the file. The read is tried again."""


class CommitUnknown(StorageError):
    """A commit may or may not have landed. A write with an idempotency key is safe to repeat."""


class ServiceError(HeadraceError):
    """Redis, a worker or beat could not be started or reached."""


class InboxFull(ServiceError):
    """The workers are behind, and the push was not accepted. Send it again later."""


class ReceiptTimeout(ServiceError):
    """The push is not known to be committed yet. Wait again."""


class ReceiptLost(ServiceError):
    """Redis lost the push before it was committed. Send it again."""


class ReceiptExpired(HeadraceError):
    """The push was dealt with so long ago that its result is no longer kept."""


class MigrationRefused(HeadraceError):
    """The plan was not started, and nothing has changed."""


class MigrationFailed(HeadraceError):
    """A migration stopped after its last completed move. Mend the cause, then resume it."""


def did_you_mean(given: str, known: Iterable[str]) -> str | None:
    """Return the end of a message about a misspelt name, if a known one is close to it."""
    close = difflib.get_close_matches(given, known, n=1)
    return f"did you mean {close[0]!r}?" if close else None


def first_line(error: object) -> str:
    """Return what to quote of another library's error, inside a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(". ")


def is_lack_of_memory(error: Exception) -> bool:
    """Say whether a decoder failed for lack of memory, which is no fault of what it was reading."""
    is_short = isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))
    return bool(is_short) and not _TERABYTES.search(str(error))
