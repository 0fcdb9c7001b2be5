"""Renaming and dropping columns, in one commit that every writer follows."""

from collections.abc import Callable
from dataclasses import dataclass, field

from headrace.delta.actions import DataFile
from headrace.inputs.column_change import ColumnChange
from headrace.inputs.roles import is_among
from headrace.table.admin.columns.checking import checked
from headrace.table.core.columns.rules import rules_after
from headrace.table.core.definition import Definition
from headrace.table.core.view import TableView
from headrace.table.write.columns.rewriting import (
    OnProgress,
    Rewriting,
    Target,
    check_may_copy,
    names_in_files,
    needs_copy,
    schema_after,
)


@dataclass(frozen=True, kw_only=True)
class AlterResult:
    """What `alter` did to a table's columns, or would do after a dry run.

    Attributes:
        version: The table's version afterwards, or None if it has no columns yet.
        renamed: The new name of each column that was renamed, by its old one.
        dropped: The columns that were dropped.
        files_rewritten: The data files that were written again for those two. With column mapping
            there are none.
        bytes_rewritten: The size that those files had.
        notices: Sentences about what producers must do.
    """

    version: int | None
    renamed: dict[str, str] = field(default_factory=dict)
    dropped: tuple[str, ...] = ()
    files_rewritten: int = 0
    bytes_rewritten: int = 0
    notices: tuple[str, ...] = ()


def rename_and_drop(
    view: TableView,
    wanted: Callable[[], ColumnChange],
    *,
    forwards: bool = True,
    on_progress: OnProgress | None = None,
) -> AlterResult:
    """`wanted` is asked at each attempt. If it `forwards`, input may keep the old names."""
    change, before = ColumnChange(), view.definition

    def plan() -> Target:
        nonlocal change, before
        change, before = checked(view, view.definition, wanted()), view.definition
        if not change:
            return Target(before)
        after = rules_after(before, change, schema_after(view.snapshot.schema, change).names)
        return Target(after, names=change, forwards=forwards)

    files = Rewriting(view, plan, on_progress).run()
    return _result(view, before, change, files)


def preview(
    view: TableView, definition: Definition, change: ColumnChange, *, will_map: bool
) -> AlterResult:
    """Return what a checked change would do."""
    names = [] if will_map else names_in_files(view, change)
    files = list(view.snapshot.files.values()) if names else []
    check_may_copy(view, files)
    are_copied = view.storage.map(lambda file: needs_copy(view, file, names), files)
    copied = [file for file, is_copied in zip(files, are_copied, strict=True) if is_copied]
    return _result(view, definition, change, copied)


def _result(
    view: TableView, before: Definition, change: ColumnChange, files: list[DataFile]
) -> AlterResult:
    taken = [*change.reused]
    taken += [
        new
        for old, new in change.renamed.items()
        if is_among(new, before.shaping.former) and before.shaping.renamed(new) != old
    ]
    return AlterResult(
        version=view.version,
        renamed=dict(change.renamed),
        dropped=tuple(change.dropped),
        files_rewritten=len(files),
        bytes_rewritten=sum(file.size for file in files),
        notices=tuple(
            f"The name {name!r} passes to another column, in input too, so a producer that means "
            "the earlier one must change before it sends more."
            for name in taken
        ),
    )
