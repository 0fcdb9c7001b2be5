"""`headrace reshard`: change the number of a table's shards, and follow it."""

import os
from dataclasses import asdict

from headrace.cli.output import DONE, FAILED, counted, note, say, say_json, show_status
from headrace.cli.tables import open_table
from headrace.table.admin.resharding.reshard import reshard
from headrace.table.index.index_folder import default_cache_dir

_NICENESS = 5  # It rewrites the table, and writers on this machine come first.


def reshard_table(table: str, shards: int, *, rewrite: bool, as_json: bool) -> int:
    view = open_table(table)
    os.nice(_NICENESS)
    try:
        done = reshard(view, shards, default_cache_dir(), rewrite=rewrite, show=show_status)
    except KeyboardInterrupt:
        note("headrace: Interrupted. The table is sound; run the same command to go on.")
        return FAILED
    finally:
        show_status("")
    if as_json:
        say_json(asdict(done))
        return DONE
    groups = f", in {counted(len(done.groups), 'group')}" if done.groups else ""
    if done.shards_before == done.shards:
        say(f"The table has {counted(done.shards, 'shard')} already{groups}.")
    else:
        say(f"Resharded from {counted(done.shards_before, 'shard')} to {done.shards:,}{groups}.")
    if done.rows_moved:
        say(f"Moved {counted(done.rows_moved, 'row')} into the new shards' buckets.")
    return DONE
