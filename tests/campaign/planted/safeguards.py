"""Ways to take a safeguard out of the workers, each of which a campaign must notice."""

from headrace.delta.log import Log
from headrace.storage.local_folder import LocalFolder
from headrace.table.maintenance import compaction


def trust_a_stalled_commit():
    def commit(self, actions, real=Log.commit):
        self._stands = lambda anchor: True
        try:
            return real(self, actions)
        finally:
            del self._stands

    Log.commit = commit
    # At its next commit, the search for a gap would sometimes rescue such a writer.
    Log._has_later_versions = lambda self: False


def overwrite_commits():
    def publish(self, path, content, *, overwrite, real=LocalFolder.publish):
        return real(self, path, content, overwrite=overwrite or path.startswith("_delta_log/"))

    LocalFolder.publish = publish


def revive_rows_in_compaction():
    """The rows that were replaced during a rewrite stay in its output."""

    def swap_actions(store, rewrite, pack, real=compaction._swap_actions):
        outputs = {file.path: file.add(data_change=False) for file in rewrite.outputs}
        return [outputs.get(a.get("add", {}).get("path"), a) for a in real(store, rewrite, pack)]

    compaction._swap_actions = swap_actions


REMOVALS = {
    "anchor": trust_a_stalled_commit,
    "put-if-absent": overwrite_commits,
    "carried-masks": revive_rows_in_compaction,
}
