"""Keeping what the judge needs, and the cluster would delete."""

import json
import os
import re
import threading
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

_JUDGED = re.compile(
    r"_delta_log/0.*|_headrace/(state|definitions|landing/\w+)/0\d+.json|(?!_headrace/).*"
)
keeping = threading.local()


def keep_deleted_files():
    """So vacuum hides no version from the judge."""
    from headrace.storage.storage import BEFORE_DELETE

    def keep(storage, paths):
        table = storage.location.removeprefix(os.environ["CAMPAIGN_LAKE"]).strip("/")
        kept = Path(os.environ["CAMPAIGN_CONTROL"], "kept")
        keeping.is_on = True
        try:
            for path in filter(_JUDGED.fullmatch, paths):
                (target := kept / table / path).parent.mkdir(parents=True, exist_ok=True)
                staged = kept / uuid.uuid4().hex
                # A stalled writer may have made the name again, so the first file counts.
                with suppress(FileNotFoundError, FileExistsError):
                    staged.write_bytes(storage.read(path))
                    os.link(staged, target)
                staged.unlink(missing_ok=True)
        finally:
            keeping.is_on = False

    BEFORE_DELETE.enable(keep)


def note_entries(inbox_class):
    """A producer does not learn the id of an entry whose reply was lost."""
    after, noted = inbox_class.after, set()

    def noting(inbox, bookmark):
        entries = after(inbox, bookmark)
        lines = [
            json.dumps([inbox._table, entry.id, entry.header.push, bool(entry.header.asks_after)])
            for entry in entries
        ]
        if new := [line for line in lines if line not in noted]:
            with open(f"{os.environ['CAMPAIGN_CONTROL']}/entries", "ab", buffering=0) as file:
                file.write("".join(f"\n{line}" for line in new).encode())
            noted.update(new)
        return entries

    inbox_class.after = noting


def note_commits():
    """A wrong version may come of a store that has lost or replaced a commit that it took."""
    from headrace.storage.storage import AFTER_CREATE

    def note(storage, path, content):
        if path.startswith("_delta_log/") and path.endswith(".json"):
            with open(f"{os.environ['CAMPAIGN_CONTROL']}/commits", "ab", buffering=0) as file:
                file.write(f"{storage.location}/{path} {zlib.crc32(content)}\n".encode())

    AFTER_CREATE.enable(note)


def note_syncs():
    """While the folder `synced` exists, it has a file for each commit whose name is durable."""
    from headrace.storage.local_folder import BEFORE_SYNC

    def note(path):
        synced = Path(os.environ["CAMPAIGN_CONTROL"], "synced")
        if path.endswith("_delta_log") and synced.exists():
            latest = max(name for name in os.listdir(path) if re.fullmatch(r"\d+.json", name))
            with suppress(FileNotFoundError):
                (synced / f"{Path(path).parent.name} {latest}").touch()

    BEFORE_SYNC.enable(note)
