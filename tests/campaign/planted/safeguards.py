"""Ways to take a safeguard out of the workers, each of which a campaign must notice."""

import os
from unittest.mock import patch

from headrace.delta.log.log import BEFORE_ANCHOR_CHECK, BEFORE_GAP_SEARCH
from headrace.storage.storage import BEFORE_CREATE
from headrace.table.maintenance.compaction import CARRYING_MASKS


def trust_a_stalled_commit():
    BEFORE_ANCHOR_CHECK.enable(lambda: True)
    # At its next commit, the search for a gap would sometimes rescue such a writer.
    BEFORE_GAP_SEARCH.enable(lambda: True)


def overwrite_commits():
    BEFORE_CREATE.enable(lambda storage, path, content: path.startswith("_delta_log/"))


def revive_rows_in_compaction():
    """The rows that were replaced during a rewrite stay in its output."""
    CARRYING_MASKS.enable(lambda: True)


def leave_data_files_unsynced():
    fsync = os.fsync

    def unless_data(descriptor):
        if not os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")).startswith("shard"):
            fsync(descriptor)

    os.fsync = unless_data


def trust_unsynced_commits():
    patch("headrace.storage.storage.Storage.make_found_durable").start()


def trust_the_index():
    patch("headrace.table.index.index_folder._is_sound", lambda path, checksum: True).start()


def acknowledge_on_receipt():
    from headrace.sources.postgres.server.slot import Stream

    send = Stream.send_status
    Stream.send_status = lambda stream, received, _, **more: send(
        stream, received, received, **more
    )


REMOVALS = {
    "anchor": trust_a_stalled_commit,
    "put-if-absent": overwrite_commits,
    "carried-masks": revive_rows_in_compaction,
    "fsync": leave_data_files_unsynced,
    "readers-fsync": trust_unsynced_commits,
    "checksum": trust_the_index,
    "late-acknowledgement": acknowledge_on_receipt,
}
