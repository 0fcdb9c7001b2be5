"""Checking what `headrace.toml` declares against the tables. Nothing is created or changed."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from headrace.cluster.core.registry import Registration
from headrace.cluster.registrar import Declared
from headrace.errors import HeadraceError, InvalidInput, InvalidUsage, MissingColumn, StorageError
from headrace.options import Options, parse_options
from headrace.service.configuration.config import Config, TableConfig, blaming, overlap
from headrace.service.reporter import Reporter
from headrace.sources.kafka.opening import open_checked
from headrace.sources.kafka.settings import Topic
from headrace.sources.landing.folder import (
    LandingFolder,
    attach,
    check_apart,
    check_cleaning,
    check_modes,
    check_some_file_fits,
)
from headrace.sources.landing.listing import Folder
from headrace.storage.storage import Storage
from headrace.table.admin import declare
from headrace.table.admin.columns.outdated import edits_to_make, up_to_date
from headrace.table.core.view import TableView


@dataclass(frozen=True, kw_only=True)
class CheckedTable:
    """A declared table that has no mistake, with what serving it would do."""

    config: TableConfig
    location: str
    folders: list[Folder]
    changes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def declared(self, reporter: Reporter) -> Declared:
        table = self.config
        opener = partial(self._open, reporter)
        return Declared(table.name, opener, self.folders, table.flags.format, table.topics)

    def _open(self, reporter: Reporter) -> TableView:
        table = self.config
        view, is_new = _open_or_define(table)
        if is_new:
            self._check_files_have_columns(view)
        view = declare.save(view, table.flags, is_new=is_new)
        reporter.attaching(landing := LandingFolder.of(view, self.folders))
        attach(landing, confirms_cleaning=_confirms_cleaning(table))
        return view

    def input_problems(self) -> Iterator[HeadraceError]:
        """Ask the brokers, and try the first input on a table that is new. It can take a while."""
        table = self.config
        try:
            view, is_new = _open_or_define(table)
            if is_new:
                self._check_files_have_columns(view)
        except MissingColumn as error:
            yield error
        except HeadraceError:
            return  # It is among the warnings.
        for topic in table.topics:
            try:
                open_checked(topic, view, table.flags.format, once=False)
            except HeadraceError as error:
                yield error

    def _check_files_have_columns(self, view: TableView) -> None:
        """A key cannot be corrected once the table exists. Any other fault only rejects a file."""
        try:
            listings = {each: each.list_files() for each in LandingFolder.of(view, self.folders)}
            check_some_file_fits(listings, self.config.flags.format)
        except (InvalidInput, StorageError) as error:
            if isinstance(error, MissingColumn):
                raise


def check_tables(
    config: Config,
    state_dir: Path,
    running: Mapping[str, CheckedTable],
    served: Sequence[Registration] = (),
) -> tuple[dict[str, CheckedTable], dict[str, str]]:
    """Return the tables to serve by name, and all the file's mistakes by section.

    One that is `running` stays as it is if its section is unchanged, or has a mistake. `served`
    has the tables that another process is running.
    """
    declared, mistakes = {table.name: table for table in config.tables}, dict(config.mistakes)

    def stays(name: str) -> bool:
        return name in declared or f"tables.{name}" in mistakes

    tables = {name: table for name, table in running.items() if stays(name)}
    registered = {table.name: table for table in served if stays(table.name)}
    locations = {name: table.location for name, table in registered.items()}
    locations |= {name: table.location for name, table in tables.items()}
    for name, table in declared.items():
        if (earlier := tables.get(name)) and earlier.config == table:
            continue
        try:
            with blaming(config.file, f"tables.{name}"):
                tables[name] = checked = _check(table, state_dir, locations, earlier)
        except InvalidUsage as error:
            mistakes[f"tables.{name}"] = str(error)
        else:
            locations[name] = checked.location
            if name in registered:
                checked.changes.extend(_serving_changes(registered[name], checked))
    return tables, mistakes


def _check(
    table: TableConfig, state_dir: Path, locations: Mapping[str, str], earlier: CheckedTable | None
) -> CheckedTable:
    named = (
        Folder.from_argument(folder, table.glob, table.modes.get(folder))
        for folder in table.landing
    )
    folders = [folder.as_resolved_in(earlier.folders if earlier else ()) for folder in named]
    storage = Storage(table.path)
    check_apart([folder.storage for folder in folders], storage, Storage(state_dir))
    ours = storage.location
    for name, other in locations.items():
        if name != table.name and overlap(other, ours):
            raise InvalidUsage(f"Its path overlaps that of {name}; give each its own folder.")
    checked = CheckedTable(config=table, location=ours, folders=folders)
    checked.warnings.extend(
        f"The landing folder {folder.storage.location} does not exist yet."
        for folder in folders
        if folder.storage.is_local and not os.path.isdir(folder.storage.location)
    )
    try:
        view, is_new = _open_or_define(table)
        landing = LandingFolder.of(view, folders)
        check_modes(landing, table.flags.format)
        check_cleaning(landing, confirms_cleaning=_confirms_cleaning(table))
    except InvalidUsage:
        raise
    except HeadraceError as error:  # The table's own trouble, which is retried.
        checked.warnings.append(str(error))
    else:
        checked.changes.extend([f"create {ours}"] if is_new else _option_changes(view, table))
        checked.changes.extend(declare.shaping_changes(view, table.flags))
        checked.changes.extend(f"load {f.storage.location}" for f in landing if not f.is_known)
        checked.changes.extend(_mode_changes(landing))
        unread = (topic for topic in table.topics if not view.state.position(0, topic.source))
        checked.changes.extend(f"read {topic.origin}" for topic in unread)
        checked.warnings.extend([*_kept_options(view, table, earlier), *_kept_modes(landing)])
        checked.warnings.extend([] if is_new else edits_to_make(view, table.flags))
    return checked


def _open_or_define(table: TableConfig) -> tuple[TableView, bool]:
    try:
        return declare.open_or_define(table.path, table.flags, sets_any_option=True)
    except declare.NeedsNewTable as error:
        if _has_had_no_row(storage := Storage(table.path)):  # Most likely, the first was mistyped.
            raise InvalidUsage(
                f"{error} This one has never had a row, so you can stop the service, delete "
                f"{storage.location}, and start again. Its rejects go with it, and its files and "
                "topics are read again."
            ) from None
        raise


def _has_had_no_row(storage: Storage) -> bool:
    view = TableView.open(storage)
    view.catch_up()
    return not view.snapshot.schema


def _serving_changes(served: Registration, table: CheckedTable) -> Iterator[str]:
    if served.location != table.location:
        yield f"serve {table.location} instead of {served.location}"
    if served.format != (format := table.config.flags.format):
        yield f"change format from {served.format} to {format}"
    read = {topic.name for topic in table.config.topics}
    for topic in (Topic(**each) for each in served.topics):
        if topic.name not in read:
            yield f"stop reading {topic.origin}"
    globs = {folder.storage.location: folder.glob for folder in table.folders}
    for location, glob in served.landing.items():
        if location not in globs:
            yield f"stop loading {location}"
        elif globs[location] != glob:
            yield f"change the glob of {location} from {glob or '*'} to {globs[location] or '*'}"


def _kept_options(
    view: TableView, table: TableConfig, earlier: CheckedTable | None
) -> Iterator[str]:
    """Warn of those whose line was taken out, and always of one that deletes rows."""
    names = {"delete_when", *(earlier.config.flags.options if earlier else ())}
    for name in sorted(names - table.flags.options.keys()):
        stored, default = getattr(view.definition.parsed_options, name), getattr(Options(), name)
        if stored != default:
            yield (
                f"The table keeps {name}={stored}, although the file does not set it; to end that, "
                f"set it to {'none' if default is None else default}."
            )


def _mode_changes(folders: Sequence[LandingFolder]) -> Iterator[str]:
    for folder in folders:
        if folder.is_known and (before := folder.remembered_mode) != folder.mode:
            yield f"change the mode of {folder.storage.location} from {before} to {folder.mode}"


def _kept_modes(folders: Sequence[LandingFolder]) -> Iterator[str]:
    for folder in folders:
        if folder.folder.mode is None and folder.mode != "upsert":
            yield (
                f"{folder.storage.location} keeps the mode {folder.mode}, although the file does "
                'not set it; to end that, set mode = "upsert".'
            )


def _option_changes(view: TableView, table: TableConfig) -> Iterator[str]:
    for name, value in parse_options(up_to_date(view, table.flags).options).items():
        if (stored := getattr(view.definition.parsed_options, name)) != value:
            yield f"change {name} from {stored} to {value}"


def _confirms_cleaning(table: TableConfig) -> bool:
    return "clean_source" in table.flags.options
