"""JSON in Redis, with a format version.

Every part and producer reads a table's registration before its other keys, so the registration's
version stands for theirs too.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from redis import RedisError

from headrace.errors import ServiceError, UnsupportedTable
from headrace.stored import Members

FORMAT = 1


class _UnknownFormat(ServiceError, RedisError):
    """A record in Redis that this release cannot read.

    A part treats it as an outage: it changes nothing, says so once, and tries again.
    """


def encode_record(fields: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT, **fields})


def decode_record(members: Members, stored: str | bytes, subject: str) -> dict[str, Any]:
    """Return the keywords that make the record."""
    fields: dict[str, Any] = json.loads(stored)
    if (found := fields.pop("format_version", None)) != FORMAT:
        raise _UnknownFormat(
            f"Redis holds {subject} in format {found}, and this release reads only format "
            f"{FORMAT}; upgrade Headrace."
        )
    return load_members(members, fields, subject)


def load_members(members: Members, fields: Mapping[str, Any], subject: str) -> dict[str, Any]:
    with refusing_unknown():
        return members.load(fields, f"In Redis, {subject}")


@contextmanager
def refusing_unknown() -> Iterator[None]:
    """Treat an unknown member as an unknown format."""
    try:
        yield
    except UnsupportedTable as error:
        raise _UnknownFormat(str(error)) from None
