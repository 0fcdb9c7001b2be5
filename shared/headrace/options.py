"""The options of a table. Their names are the same in Python, TOML and `--set`."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime, timedelta
from typing import Any, Self, TypeVar

from headrace.errors import InvalidUsage, did_you_mean

Parsed = TypeVar("Parsed")

MINUTE = 60.0
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MIB = 1 << 20
# A query that is still running needs the files of the version that it started on.
SAFE_RETENTION = HOUR

_SECONDS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_BYTES |= {"kib": 1 << 10, "mib": MIB, "gib": 1 << 30}
_QUANTITY = re.compile(r"\s*(\d+(?:\.\d+)?(?:e[-+]?\d+)?)\s*([a-z]*)\s*")
_SECONDS_MAX = 1000 * 365 * DAY
# Row numbers in the key index and in deletion vectors have 32 bits.
_COUNT_MAX = 2**31 - 1


def _quantity(value: object, units: Mapping[str, float]) -> float:
    match = _QUANTITY.fullmatch(str(value).lower())
    return float(match[1]) * units[match[2]] if match and match[2] in units else math.nan


def duration(value: object) -> float:
    """Return seconds, given seconds, a `timedelta` or a text such as `90s` or `7d`."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else _quantity(value, _SECONDS)
    if not 0 <= seconds <= _SECONDS_MAX:
        raise ValueError("a duration such as 30s, 15m, 12h or 7d")
    return seconds


def size(value: object) -> int:
    count = _quantity(value, _BYTES)
    if not 1 <= count < 2**63:
        raise ValueError("a size such as 500kB, 64MiB or 1GiB")
    return int(count)


def _count(least: int, most: int = _COUNT_MAX) -> Callable[[object], int]:
    def parse(value: object) -> int:
        digits = str(value).strip().replace("_", "")
        if not re.fullmatch(r"-?[0-9]{1,10}", digits) or not least <= int(digits) <= most:
            raise ValueError(f"a whole number from {least} to {most:,}")
        return int(digits)

    return parse


def _flag(value: object) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in ("true", "on", "false", "off"):
        raise ValueError("true or false")
    return spelling in ("true", "on")


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choice

    return parse


def _condition(value: object) -> str:
    if not re.match(r"[^=]+=", str(value)):
        raise ValueError("of the form COLUMN=VALUE")
    return str(value)


def _encoding(value: object) -> str:
    try:
        b"".decode(str(value))
        "".encode(str(value))
    except (LookupError, UnicodeError):
        raise ValueError("an encoding such as cp1250 or shift_jis") from None
    return str(value)


def _character(value: object) -> str:
    character = {"tab": "\t", "\\t": "\t"}.get(str(value), str(value))
    if not re.fullmatch(r"[\t\x01 !#-,/:-@_`|~]", character):
        raise ValueError("one punctuation mark, or tab")
    return character


def _mark(value: object) -> str:
    mark = {"backslash": "\\"}.get(str(value).lower(), str(value).lower())
    if not re.fullmatch(r"""auto|none|["'`\\^~#$%&*@!?/|]""", mark):
        raise ValueError("one mark such as \", ' or \\, or none, or auto")
    return mark


def _sheet(value: object) -> str:
    is_number = isinstance(value, int) and not isinstance(value, bool) and value > 0
    if not (is_number or (isinstance(value, str) and value.strip())):
        raise ValueError("a sheet's name, or its number from 1")
    return str(value)


def moment(value: object) -> str:
    """Return `earliest`, `latest`, or a time in ISO 8601. One without a zone is in UTC."""
    if (text := str(value).strip()).lower() in ("earliest", "latest"):
        return text.lower()
    try:
        found = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("earliest, latest, or a time such as 2026-03-01T09:00:00Z") from None
    return found.replace(tzinfo=found.tzinfo or UTC).isoformat()


def _registry_url(value: object) -> str:
    if re.search("[@?]", url := str(value).strip().rstrip("/")):
        raise InvalidUsage(
            "The table would keep a password that is in the URL of schema_registry; give it in "
            "HEADRACE_SCHEMA_REGISTRY_AUTH instead, as USER:PASSWORD."
        )
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[!-~]*)?", url, re.ASCII):
        raise ValueError("a URL such as http://HOST:8081")
    return url


def _names(value: object) -> list[str]:
    names = value if isinstance(value, list) else str(value).split(",")
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError("column names, separated by commas")
    return [name.strip() for name in names]


def _table_names(value: object) -> list[str]:
    try:
        return _names(value)
    except ValueError:
        raise ValueError("table names such as public.orders, separated by commas") from None


def _optional(parse: Callable[[object], Any]) -> Callable[[object], Any]:
    return lambda value: None if str(value).lower() == "none" else parse(value)


def _option(default: object, parse: Callable[[object], object]) -> Any:
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Durations are in seconds and sizes in bytes. `docs/reference/options.md` has each one."""

    target_row_num: int = _option(2_000_000, _count(1))
    max_buckets: int | None = _option(None, _optional(_count(1)))
    empty_bucket_threshold: int = _option(-1, _count(-1))
    min_refresh_interval: float = _option(DAY, duration)
    refresh_timeout: float = _option(5 * MINUTE, duration)
    scheduled_refresh: bool = _option(True, _flag)

    compact_min_files: int = _option(8, _count(2))
    compact_masked_percent: int = _option(20, _count(1, 100))
    compact_busy_masked_percent: int | None = _option(None, _optional(_count(1, 100)))
    checkpoint_interval: int = _option(100, _count(1))
    history_retention: float = _option(7 * DAY, duration)
    history_max_versions: int = _option(10_000, _count(1))
    auto_vacuum: bool = _option(True, _flag)
    inline_vectors: bool = _option(False, _flag)
    # deltalake and Polars hang on a local table with about 600 files whose vectors are on disk.
    max_vectors_on_disk: int | None = _option(300, _optional(_count(0)))
    allow_short_history: bool = _option(False, _flag)
    patch_cache: bool = _option(False, _flag)

    tombstone_retention: float = _option(7 * DAY, duration)
    idempotency_retention: float = _option(7 * DAY, duration)
    reject_retention: float = _option(30 * DAY, duration)

    subscription_retention: float = _option(14 * DAY, duration)
    change_data_feed: bool = _option(False, _flag)
    column_mapping: bool = _option(False, _flag)
    receipt_retention: float = _option(HOUR, duration)
    inbox_max_bytes: int = _option(256 * MIB, size)
    push_max_bytes: int = _option(32 * MIB, size)
    new_columns: str = _option("add", _one_of("add", "refuse"))
    widen_max_rows: int | None = _option(None, _optional(_count(0)))

    format: str = _option("auto", _one_of("auto", "debezium", "dms"))
    source_table: Sequence[str] | None = _option(None, _optional(_table_names))
    delete_when: str | None = _option(None, _optional(_condition))
    encoding: str | None = _option(None, _optional(_encoding))
    separator: str | None = _option(None, _optional(_character))
    quote: str = _option("auto", _mark)
    escape: str = _option("auto", _mark)
    csv_columns: Sequence[str] | None = _option(None, _optional(_names))
    decimal_separator: str | None = _option(None, _optional(_one_of("point", "comma")))
    date_order: str | None = _option(None, _optional(_one_of("dmy", "mdy")))
    sheet: str | None = _option(None, _optional(_sheet))

    schema_registry: str | None = _option(None, _optional(_registry_url))
    start_from: str = _option("earliest", moment)
    trust_message_keys: bool = _option(False, _flag)

    input_retention: float | None = _option(None, _optional(duration))
    max_file_age: float | None = _option(None, _optional(duration))
    log_compact_interval: int = _option(10, _count(1))
    clean_source: str = _option("off", _one_of("off", "archive", "delete"))
    max_fetchers: int = _option(2, _count(1, 64))
    fetch_buffer: int = _option(64 * MIB, size)
    settle_time: float = _option(2.0, duration)
    max_poll_interval: float = _option(30.0, duration)
    max_files_per_batch: int = _option(1000, _count(1))
    max_bytes_per_batch: int = _option(256 * MIB, size)

    def __post_init__(self) -> None:
        if self.empty_bucket_threshold > self.target_row_num:
            raise InvalidUsage(
                "empty_bucket_threshold must not exceed target_row_num; 10 to 20% of it is advised."
            )
        if self.history_retention < SAFE_RETENTION and not self.allow_short_history:
            raise InvalidUsage(
                "A history_retention of under an hour can delete files that a running query is "
                "reading; give a longer one, or set allow_short_history=true."
            )

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> Self:
        return cls(**parse_options(given))


# These say how files are read, not what the table is, so a later command may change them.
LANDING_OPTIONS = frozenset(
    {"input_retention", "max_file_age", "log_compact_interval", "clean_source", "settle_time"}
    | {"max_files_per_batch", "max_bytes_per_batch", "max_fetchers", "fetch_buffer"}
    | {"source_table", "max_poll_interval"}
    | {"format", "delete_when", "encoding", "separator", "csv_columns", "decimal_separator"}
    | {"date_order", "quote", "escape", "sheet"}
    | {"schema_registry", "start_from", "trust_message_keys"}
)


def parse_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Check the options that a user gave, and return them in their stored form."""
    if not isinstance(given, Mapping):
        raise InvalidUsage(f"options must be a dict of names and values, not {given!r}.")
    parsers = {option.name: option.metadata["parse"] for option in fields(Options)}
    parsed = {}
    for name, value in given.items():
        if name not in parsers:
            fix = did_you_mean(str(name), parsers) or f"use one of {', '.join(parsers)}."
            raise InvalidUsage(f"There is no option {name!r}; {fix}")
        try:
            parsed[name] = parsers[name](value)
        except ValueError as expected:
            raise InvalidUsage(f"Option {name!r} must be {expected}, not {value!r}.") from None
    return parsed


def parse_argument(name: str, given: object, parse: Callable[[object], Parsed]) -> Parsed:
    try:
        return parse(given)
    except ValueError as expected:
        raise InvalidUsage(f"{name} must be {expected}, not {given!r}.") from None


def parse_retention(given: object) -> float | None:
    return None if given is None else parse_argument("The retention", given, duration)
