"""Rewriting the deletion vectors that Trino cannot read: inline ones, and those in `_dv/`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from headrace.delta.actions import Action
from headrace.table.core.transaction import Transaction, transact
from headrace.table.core.view import TableView

_FILES_PER_COMMIT_MAX = 1000


def unportable_files(view: TableView) -> list[str]:
    files = view.snapshot.files.values()
    return [file.path for file in files if file.vector and not file.vector.is_portable]


def rewrite_vectors(view: TableView) -> int:
    """Store such vectors as a write would now, and return how many. No row or data file changes."""
    paths = view.at_latest(partial(unportable_files, view))
    return sum(
        transact(view, partial(_attempt, paths[n : n + _FILES_PER_COMMIT_MAX]))
        for n in range(0, len(paths), _FILES_PER_COMMIT_MAX)
    )


def _attempt(paths: Sequence[str], transaction: Transaction) -> int:
    """Each attempt starts from the vectors as they are now, so no masked row comes back."""
    view = transaction.view
    if not view.may_mask:
        return 0
    view.check_writable()
    pack, now_ms = transaction.new_vectors(), view.now_ms()
    removes: list[Action] = []
    adds: list[Action] = []
    for file in map(view.snapshot.files.get, paths):
        if file and file.vector and not file.vector.is_portable:
            vector = pack.add(view.mask(file), file.vector)
            if not (vector.is_inline and file.vector.is_inline):
                removes.append(file.remove(now_ms, data_change=False))
                adds.append(replace(file, vector=vector).add(data_change=False))
    if adds:
        transaction.stage_vectors(pack)
        transaction.commit("OPTIMIZE", removes + adds)
    return len(adds)
