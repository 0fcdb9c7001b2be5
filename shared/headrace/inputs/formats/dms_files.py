"""What the name of a file from AWS DMS says: whether it is part of the full load, or changes."""

import re

_FULL_LOAD = re.compile(r"(.*/)?LOAD[0-9A-F]+(\.[^/]*)?", re.DOTALL)


def is_full_load(path: str) -> bool:
    return _FULL_LOAD.fullmatch(path) is not None
