"""What a user declares of a mirror, and the names that follow from it."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from headrace.declaration import Declaration, DeclaredMerging, DeclaredShaping
from headrace.errors import InvalidUsage
from headrace.options import Options, parse_argument, size

if TYPE_CHECKING:  # It needs Arrow, which beat and `--help` must not wait for.
    from headrace.storage.storage import Location

RETAINED_BYTES_MAX = 10 << 30
_SERVER = r"(?:\[[^\]]*\]|[^@/?:,]*)(?::\d*)?"
# libpq takes all that comes before an @ for the login, even a ?.
_URL = re.compile(
    rf"postgres(?:ql)?://(?:[^@/?]*@|(?![^/]*@)){_SERVER}(?:,{_SERVER})*(?:/[^@?]*)?(?:\?.*)?",
    re.DOTALL,
)
_LOGIN_PASSWORD = re.compile(r"^(\w+://[^:@/?]*):[^@/?]*(?=@)")
_SECRET_PARAMETER = re.compile(r"\w*(password|secret|_key)=")
_PLAIN_FOLDER = re.compile(r"(?!_headrace$|_delta_log$)\w([\w .$-]*\w)?")


class TableName(NamedTuple):
    """A table of the source, as its catalog spells it."""

    schema: str
    table: str

    def __str__(self) -> str:
        return ".".join(quoted(part) if re.search('[."]', part) else part for part in self)

    @property
    def folder(self) -> str:
        """Its place in the lake. A name that is no safe folder's is told apart by a hash."""
        return "/".join(
            part
            if _PLAIN_FOLDER.fullmatch(part)
            else re.sub(r"\W", "_", part) + "~" + hashlib.sha256(part.encode()).hexdigest()[:8]
            for part in self
        )

    def matches(self, pattern: str) -> bool:
        """A `*` stands for any text, and a pattern without a schema for a table in `public`."""
        if pattern != "*" and "." not in pattern:
            pattern = f"public.{pattern}"
        expression = ".*".join(map(re.escape, pattern.replace('"', "").split("*")))
        return re.fullmatch(expression, ".".join(self).replace('"', ""), re.DOTALL) is not None


@dataclass(frozen=True, kw_only=True)
class Mirror:
    """A database, and the lake that is to hold its tables."""

    name: str  # The cluster calls each table by this, a dot, and the table's own name.
    url: str = field(repr=False)
    lake: str
    tables: list[str] | None = None  # Patterns. None takes every table that can be mirrored.
    publication: str | None = None  # An administrator's, which is never changed.
    retained_bytes_max: int = RETAINED_BYTES_MAX
    declarations: dict[str, Declaration] = field(default_factory=dict)  # By pattern.

    @classmethod
    def from_json(cls, text: str) -> "Mirror":
        found = json.loads(text)
        for pattern, each in found["declarations"].items():
            each["shaping"] = DeclaredShaping(**each["shaping"])
            each["merging"] = DeclaredMerging(**each["merging"])
            found["declarations"][pattern] = Declaration(**each)
        return cls(**found)

    def to_json(self) -> str:
        """It has the password, so it is only for the environment of the reader's process."""
        return json.dumps(asdict(self))

    def selects(self, name: TableName) -> bool:
        return self.tables is None or any(map(name.matches, self.tables))

    def names(self, name: TableName) -> bool:
        """Say whether the user has asked for this very table."""
        return any(map(name.matches, self._literal_patterns()))

    def unmatched(self, found: Collection[TableName]) -> list[str]:
        """Return the tables that the user has named, and that are not among these."""
        return _unmatched(self._literal_patterns(), found)

    def unused_patterns(self, found: Collection[TableName]) -> dict[str, str]:
        """Return what the user has declared for none of these tables, each with words for that."""
        sections = _unmatched(self.declarations.keys() - {"*"}, found)
        return dict.fromkeys(_unmatched(self.tables or (), found), "There is no such table.") | {
            f'per_table."{pattern}"': "It matches no table that is mirrored."
            for pattern in sections
        }

    def unused_secrets(self, found: Collection[TableName]) -> list[str]:
        """Return the sections that hash or drop columns, and match none of these tables."""
        shapings = ((pattern, each.shaping) for pattern, each in self.declarations.items())
        return _unmatched(
            (p for p, each in shapings if p != "*" and (each.hash or each.drop)), found
        )

    def declaration_of(self, name: TableName) -> Declaration:
        return self.declarations.get(self._section_of(name), Declaration())

    def shares_declaration(self, name: TableName) -> bool:
        return "*" in self._section_of(name)

    def has_own_declaration(self, name: TableName) -> bool:
        return "*" not in (self._section_of(name) or "*")

    def location_of(self, name: TableName) -> str:
        return f"{self.lake}/{name.folder}"

    def served_name(self, name: TableName) -> str:
        return f"{self.name}.{name}"

    def _section_of(self, name: TableName) -> str:
        """A table has that of its own name, or else that of the longest pattern which matches."""
        patterns = filter(name.matches, self.declarations)
        return max(patterns, key=lambda pattern: ("*" not in pattern, len(pattern)), default="")

    def _literal_patterns(self) -> list[str]:
        return [pattern for pattern in self.tables or () if "*" not in pattern]


def declare_mirror(
    url: str,
    lake: "Location",
    *,
    name: str | None = None,
    tables: str | Sequence[str] | None = None,
    publication: str | None = None,
    max_retained_log: object = None,
    declarations: Mapping[str, Declaration] | None = None,
) -> Mirror:
    """Check what a user has given. Without a name, the mirror has its database's."""
    from headrace.storage.storage import resolve

    check_url(url)
    patterns = None if tables is None else [tables] if isinstance(tables, str) else list(tables)
    if patterns == [] or not all(isinstance(each, str) and each for each in patterns or ()):
        raise InvalidUsage("Name the tables as SCHEMA.TABLE, such as public.orders or sales.*.")
    if publication is not None and not (isinstance(publication, str) and publication):
        raise InvalidUsage(f"Give the publication's name, not {publication!r}.")
    for declaration in (declarations or {}).values():
        Options.parse(declaration.options)
    limit = RETAINED_BYTES_MAX if max_retained_log is None else max_retained_log
    if (limit := parse_argument("max_retained_log", limit, size)) < 10**6:
        raise InvalidUsage("max_retained_log must be at least 1MB; give its unit, as in 10GiB.")
    database = without_secrets(url).partition("?")[0].partition("://")[2].partition("/")[2]
    return Mirror(
        name=name or re.sub(r"\W", "_", unquote(database)) or "postgres",
        url=url,
        lake=resolve(lake),
        tables=patterns,
        publication=publication,
        retained_bytes_max=limit,
        declarations=dict(declarations or {}),
    )


def _unmatched(patterns: Iterable[str], names: Collection[TableName]) -> list[str]:
    return sorted(p for p in patterns if not any(name.matches(p) for name in names))


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def check_url(url: object) -> None:
    """libpq would take a part of an unescaped password for the host, and then quote it."""
    if not (isinstance(url, str) and _URL.fullmatch(url)):
        raise InvalidUsage(
            "The database's URL must look like postgresql://USER@HOST:5432/DATABASE. In a "
            "password, write @ as %40, / as %2F and ? as %3F."
        )


def check_driver() -> None:
    if find_spec("psycopg") is None:
        raise InvalidUsage(
            "A mirror needs PostgreSQL's driver; install it with: pip install 'headrace[postgres]'"
        )


def without_secrets(url: str) -> str:
    address, _, query = _LOGIN_PASSWORD.sub(r"\1", url).partition("?")
    kept = "&".join(p for p in query.split("&") if p and not _SECRET_PARAMETER.match(unquote(p)))
    return address + f"?{kept}" * bool(kept)
