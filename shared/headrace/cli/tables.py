"""Opening the table that a command names."""

from headrace.errors import TableNotFound
from headrace.service.configuration.config import nearby_config
from headrace.storage.storage import Storage, resolve
from headrace.table.core.view import TableView


def open_table(location: str) -> TableView:
    try:
        return TableView.open(Storage(location))
    except TableNotFound as error:
        paths = {table.name: table.path for table in getattr(nearby_config(), "tables", ())}
        if paths.get(location, resolve(location)) == resolve(location):
            raise
        raise TableNotFound(
            f"{location!r} is a table's name in headrace.toml; give its path, {paths[location]}."
        ) from error
