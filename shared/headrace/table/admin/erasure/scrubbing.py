"""Taking some keys' values out of a table's state: its rejects, results and tombstones."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.inputs.batch import Batch
from headrace.inputs.batch_bytes import encode_batch
from headrace.inputs.fit.subsets import rows_alone
from headrace.inputs.roles import is_among
from headrace.inputs.values.arrays import Integers, Mask
from headrace.inputs.values.json_values import to_json, to_python
from headrace.inputs.values.plain_arrays import take_plain
from headrace.table.admin.erasure.mentions import Mentions
from headrace.table.core import journal
from headrace.table.core.journal import (
    IDEMPOTENCY,
    RECEIPTS,
    REJECTS,
    REPLAYABLE,
    TOMBSTONES,
    Segment,
)
from headrace.table.core.keys.hashing import Hashes, hash_keys
from headrace.table.core.result import NOTICE, REJECT
from headrace.table.core.state import TableState
from headrace.table.core.transaction import Transaction
from headrace.table.core.view import TableView
from headrace.table.journals.copies import without_copies
from headrace.table.journals.replayable import numbered_batches, whole_keys
from headrace.table.journals.tombstones import hashes_in

ERASED = "It may have held an erased key, so its text has been erased."

# Some records as they are to be, or None if they stay as they are.
_Scrubbed: TypeAlias = pa.Table | None


def without_notices(state: TableState) -> TableState:
    """A notice may quote a cell, and says nothing of whose it is."""
    totals = {
        source: {name: n for name, n in counts.items() if not name.startswith(NOTICE)}
        for source, counts in state.totals.items()
    }
    return replace(state, totals=totals)


class Scrubber:
    """One erase's work on the journals. It reads each segment once, however many races it loses."""

    def __init__(self, view: TableView, keys: pa.Table) -> None:
        self._view, self.mentions = view, Mentions(keys)
        self._keys, _ = hash_keys(keys, view.definition.hash_types).sort()
        self._numbers: set[int] = set()  # Of the replayable rejects that go.
        self._doubted: set[int] = set()  # Of those that go although they may have another key.
        self._others: set[int] = set()  # Of those that surely have another key.
        self._texts: set[str] = set()  # The records and reasons of the rejects that go.
        self._scrubbed: dict[Segment, list[pa.Table] | None] = {}
        self._staged: dict[Segment, list[Segment]] = {}
        self._rejects: set[tuple[object, ...]] = set()

    def count_rejects(self) -> int:
        """Return how many rejects have held the keys, or may have."""
        for _ in self._changes():
            pass
        return len(self._rejects)

    def scrubbed(self, transaction: Transaction) -> TableState:
        """Stage the segments that change, and return the state that has those in their place."""
        state = self._view.state
        for name, old, slices in self._changes():
            new = self._staged.get(old)
            if new is None or not all(transaction.holds(each.path) for each in new):
                new = self._staged[old] = transaction.stage_segments(name, slices)
            at = (segments := state.segments(name)).index(old)
            state = state.with_journal(name, [*segments[:at], *new, *segments[at + 1 :]])
        return without_copies(without_notices(state))

    def _changes(self) -> Iterator[tuple[str, Segment, list[pa.Table]]]:
        """Each journal needs what has been found in the one before."""
        steps: dict[str, Callable[[pa.Table], _Scrubbed]] = {
            REPLAYABLE: self._replayable,
            REJECTS: self._rejected,
            IDEMPOTENCY: self._results,
            RECEIPTS: self._results,
            TOMBSTONES: self._tombstones,
        }
        for name, scrub in steps.items():
            for segment in self._view.state.segments(name):
                if segment not in self._scrubbed:
                    slices = journal.read_in_slices(self._view.storage, segment)
                    pairs = [(records, scrub(records)) for records in slices]
                    is_changed = any(new is not None for _, new in pairs)
                    kept = [old if new is None else new for old, new in pairs]
                    self._scrubbed[segment] = kept if is_changed else None
                if (changed := self._scrubbed[segment]) is not None:
                    yield name, segment, changed

    def _has_key(self, hashes: Hashes) -> Mask:
        found = np.zeros(len(hashes), np.bool_)
        found[self._keys.find_all(hashes)[0]] = True
        return found

    def _tombstones(self, records: pa.Table) -> _Scrubbed:
        is_theirs = self._has_key(hashes_in(records))
        return records.filter(~is_theirs) if is_theirs.any() else None

    def _replayable(self, records: pa.Table) -> _Scrubbed:
        """A record's rows are numbered in a run, so it is split where one is taken out."""
        view, kept, is_changed = self._view, [], False
        stored = records.to_pylist()
        for record, (numbers, batch) in zip(stored, numbered_batches(records), strict=True):
            if not (is_theirs := self._theirs(numbers, batch)).any():
                kept.append(record)
                continue
            is_changed, rest = True, np.flatnonzero(~is_theirs)
            for run in np.split(rest, np.flatnonzero(np.diff(rest) > 1) + 1) if len(rest) else ():
                own = rows_alone(batch, run, view.snapshot.schema, view.roles)
                kept.append(record | {"first": int(numbers[run[0]]), "batch": encode_batch(own)})
        return pa.Table.from_pylist(kept, records.schema) if is_changed else None

    def _theirs(self, numbers: Integers, batch: Batch) -> Mask:
        view, definition = self._view, self._view.definition
        is_whole, keys = whole_keys(batch, view.columns(definition.key), definition.roles)
        is_theirs = np.zeros(len(numbers), np.bool_)
        is_theirs[is_whole] = self._has_key(hash_keys(keys, definition.hash_types))
        self._numbers.update(numbers[is_theirs].tolist())
        if len(misfits := np.flatnonzero(~is_whole)):  # Such a key may be ours, badly spelled.
            aliases = [each for name in definition.key for each in definition.shaping.aliases(name)]
            names = [name for name in batch.rows.column_names if is_among(name, aliases)]
            columns = (to_python(take_plain(batch.rows[name], misfits)) for name in names)
            cells = zip(*columns, strict=True)
            is_theirs[misfits] = [self.mentions.are_in(to_json(key)) for key in cells]
            self._doubted.update(numbers[misfits][is_theirs[misfits]].tolist())
        self._others.update(numbers[~is_theirs].tolist())
        return is_theirs

    def _rejected(self, records: pa.Table) -> _Scrubbed:
        kept, stored = [], records.to_pylist()
        for reject in stored:
            number, text = reject["misfit"], reject["record"]
            rest = text if number in self._others else self._without_mentions(text, reject["line"])
            if number in self._doubted:
                rest = ""
            elif number not in self._numbers and rest == text:
                kept.append(reject)
                continue
            self._rejects.add(tuple(reject.values()))
            self._texts.update(filter(None, (text, reject["reason"])))
            if number not in self._numbers:  # Its file and line stay, as it may be another key's.
                kept.append(reject | {"record": rest, "reason": ERASED, "misfit": None})
        return None if kept == stored else pa.Table.from_pylist(kept, records.schema)

    def _without_mentions(self, text: str, line: int | None) -> str:
        """A refused push is kept whole, as a line for each row."""
        rows = text.split("\n") if line is None else [text]
        return "\n".join(row for row in rows if not self.mentions.are_in(self._key_part(row)))

    def _key_part(self, text: str) -> str:
        """Return only the key's cells of a record that plainly has them, or else all of it."""
        definition = self._view.definition
        with suppress(ValueError, RecursionError, AttributeError, KeyError):
            cells = {name.lower(): cell for name, cell in json.loads(text).items()}
            if not (definition.shaping.column_changes or definition.shaping.renames):
                return to_json([cells[name.lower()] for name in definition.key])
        return text

    def _results(self, records: pa.Table) -> _Scrubbed:
        """A write's stored result has its first rejects, or its error."""
        has_text = pc.match_substring_regex(records["done"], r'"(rejects": \[\[|error": \[)')
        texts = (stored := records["done"].to_pylist()).copy()
        for at in np.flatnonzero(has_text.to_numpy()).tolist():
            if self._scrub_result(done := json.loads(texts[at])):
                texts[at] = json.dumps(done)
        at = records.schema.get_field_index("done")
        return None if texts == stored else records.set_column(at, "done", pa.array(texts))

    def _scrub_result(self, done: dict[str, object]) -> bool:
        before = json.dumps(done)
        reason, record = map(REJECT.names.index, ("reason", "record"))
        result, error = done["result"], done["error"]
        for reject in result["rejects"] if isinstance(result, dict) else ():
            # The table's own copy of it may have expired.
            if reject[record] in self._texts or self.mentions.are_in(
                self._key_part(reject[record])
            ):
                reject[reason], reject[record] = ERASED, ""
        if isinstance(error, list) and any(error[1] in text for text in self._texts):
            error[1] = ERASED
        return json.dumps(done) != before
