"""An uploader of files."""

import io
import json

import polars as pl

_WAITING_MAX = 12  # On a busy machine, exports would otherwise pile up without end.


def files_loaded(view):
    return sum(counts.get("files_loaded", 0) for counts in view.state.totals.values())


class Uploader:
    """Each file of the table `plain` also has one bad row."""

    def __init__(self, cluster, spec, watch):
        self._lake, self._spec, self._watch = cluster.lake, spec, watch
        self._unsent, self._loaded = None, 0
        self.files = {}  # The good rows, by the file's name.
        self.has_bad_rows = spec.name == "plain"

    def step(self, chance, *, is_ending=False):
        """Return whether a file has yet to land."""
        if len(self.files) >= self._loaded + _WAITING_MAX:
            self._loaded = self._watch.look(self._spec.name, files_loaded) or self._loaded
        has_room = len(self.files) < self._loaded + _WAITING_MAX
        if self._unsent is None and has_room and not is_ending:
            rows = self._spec.file(chance, number := len(self.files))
            frame, suffix = pl.DataFrame(rows, self._spec.schema), "parquet"
            frame.write_parquet(content := io.BytesIO())
            if self.has_bad_rows:
                lines = "".join(f"{json.dumps(row)}\n" for row in [*rows, {"v": "no key"}])
                content, suffix = io.BytesIO(lines.encode()), "jsonl"
            self.files[name := f"{number:06}.{suffix}"] = frame
            self._unsent = f"landing/{self._spec.name}/{name}", content.getvalue()
        if self._unsent and self._lake.has_landed(*self._unsent):
            self._unsent = None
        return self._unsent is not None
