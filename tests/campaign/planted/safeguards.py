"""Ways to take a safeguard out of the workers, each of which a campaign must notice."""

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


REMOVALS = {
    "anchor": trust_a_stalled_commit,
    "put-if-absent": overwrite_commits,
    "carried-masks": revive_rows_in_compaction,
}
