"""Mirrors without a service. PostgreSQL's driver is imported only once it is known to be there."""

from collections.abc import Sequence

from headrace.sources.postgres.settings import check_driver, declare_mirror
from headrace.storage.storage import Location
from headrace.table.core.result import WriteResult
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import default_cache_dir


def mirror(
    url: str,
    lake: Location,
    *,
    tables: str | Sequence[str] | None = None,
    publication: str | None = None,
) -> dict[str, WriteResult]:
    """Copy a database's tables to `lake/SCHEMA/TABLE`, or apply what has changed since last time.

    It returns once all that was committed at its start is in the lake, with each table's counts.
    Between calls, the database retains its log for the mirror, until `remove_mirror`.

    Args:
        url: As in `postgresql://USER@HOST/DATABASE`. `PGPASSWORD` and `.pgpass` apply.
        lake: A folder, or an object store's URL.
        tables: Only these, each as `SCHEMA.TABLE`, in which `*` stands for any text.
        publication: One that an administrator has made, instead of the mirror's own.

    Raises:
        ServiceError: The source is unreachable or not ready, or some table keeps failing.
    """
    declared = declare_mirror(url, lake, tables=tables, publication=publication)
    check_driver()
    from headrace.sources.postgres.standalone import catch_up

    return catch_up(declared)


def remove_mirror(url: str, lake: Location) -> None:
    """Drop the slot and the publication that a lake's mirror has made. Its tables stay."""
    declared = declare_mirror(url, lake)
    check_driver()
    from headrace.sources.postgres.session import opened

    with opened(declared) as session:
        session.remove()


def source_differences(view: TableView, url: str | None = None) -> list[str]:
    check_driver()
    from headrace.sources.postgres.verifying import source_problems

    return source_problems(view, default_cache_dir(), url)
