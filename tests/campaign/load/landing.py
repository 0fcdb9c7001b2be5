"""An uploader of files."""

import io
import json

import polars as pl


class Uploader:
    """Each file of the table `plain` also has one bad row."""

    def __init__(self, cluster, spec):
        self._lake, self._spec, self._unsent = cluster.lake, spec, None
        self.files = {}  # The good rows, by the file's name.
        self.has_bad_rows = spec.name == "plain"

    def step(self, chance, *, is_ending=False):
        """Return whether a file has yet to land."""
        if self._unsent is None and not is_ending:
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
