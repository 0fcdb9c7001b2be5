"""JSON in Redis, with a format version.

Every part and producer reads a table's registration before its other keys, so the registration's
version stands for theirs too.
"""

import json
from collections.abc import Mapping
from typing import Any

from redis import RedisError

from headrace.errors import ServiceError

FORMAT = 1


class _UnknownFormat(ServiceError, RedisError):
    """A part treats it as an outage: it changes nothing, says so once, and tries again."""


def encode_record(fields: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT, **fields})


def decode_record(stored: str | bytes, subject: str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(stored)
    if (found := fields.pop("format_version", None)) != FORMAT:
        raise _UnknownFormat(
            f"Redis holds {subject} in format {found}, and this release reads only format "
            f"{FORMAT}; upgrade Headrace."
        )
    return fields
