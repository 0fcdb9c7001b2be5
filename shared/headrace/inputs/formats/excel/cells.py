"""A cell's value as text, in the plain spelling that CSV would have for it."""

import datetime as dt
from typing import Any

_EXACT_MAX = 2**53  # From here on, a double skips whole numbers.
_TYPED_MAX = 10**15  # Excel replaces the digits after the fifteenth with zeros.


def text_of(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value if value and value != "\\N" else None
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float | int):
        if -_EXACT_MAX < value < _EXACT_MAX and value == int(value):
            return str(int(value))
        # Excel shows 15 digits, so that 0.1 + 0.2 is 0.3.
        return f"{value:.15G}"
    if isinstance(value, dt.date | dt.time):
        return str(value)
    if isinstance(value, dt.timedelta):
        hours, rest = divmod(abs(value), dt.timedelta(hours=1))
        return f"{'-' * (value.days < 0)}{hours:02}{str(rest).removeprefix('0')}"
    return str(value.value)  # An error, such as #N/A.


def may_have_lost_digits(value: object) -> bool:
    if not isinstance(value, float | int):
        return False
    return abs(value) >= _EXACT_MAX or (abs(value) >= _TYPED_MAX and value % 10 == 0)
