import itertools
import json
import os
import time
from pathlib import Path

from deltalake import DeltaTable

_ticks = itertools.count()
_AN_HOUR_AGO = time.time() - 3600


def drop(folder, name, content, modified=None):
    """Land a file whole, with a modification time later than that of the file before."""
    target = folder / name
    target.parent.mkdir(parents=True, exist_ok=True)
    staged = target.with_name(".staged")
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    staged.write_bytes(content.encode() if isinstance(content, str) else content)
    modified = _AN_HOUR_AGO + next(_ticks) / 100 if modified is None else modified
    os.utime(staged, (modified, modified))
    return staged.rename(target)


def actions(path, version, kind):
    lines = (path / "_delta_log" / f"{version:020}.json").read_text().splitlines()
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def data_files(path):
    return set(path.rglob("shard*.parquet"))


def live_files(path):
    return {Path(uri) for uri in DeltaTable(path).file_uris()}


def age(path, seconds):
    """Make everything in a folder older."""
    for file in path.rglob("*"):
        modified = file.stat().st_mtime_ns - int(seconds * 1e9)
        os.utime(file, ns=(modified, modified))
