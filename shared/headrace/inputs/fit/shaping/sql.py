"""Parsing an expression, and refusing one that reads anything but its own row.

Polars parses the SQL, and hands over its tree as JSON. It opens the files that a subquery names
while it parses, so the text is checked first.
"""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from headrace.errors import InvalidUsage, first_line
from headrace.forking import POLARS
from headrace.inputs.shaping import FILE

if TYPE_CHECKING:
    import polars as pl

Node = Any  # Of Polars' tree: a dict whose one key is its kind.

# Without the columns' types Polars cannot parse these two, so other syntax stands in for them.
DATE_TRUNC, TIME_ZONE = "\x01date_trunc", "\x01zone "

_NAME = r'(?:[^\W\d]\w*|"(?:[^"]|"")*")'
_TOKEN = re.compile(
    rf"(?P<zone>\bAT\s+TIME\s+ZONE\s+'(?P<place>[^']*)')|(?P<trunc>\bDATE_TRUNC\s*\()"
    rf"|(?P<text>'(?:[^']|'')*')|(?P<name>{_NAME}(?:\.{_NAME})*)|--|/\*|\S",
    re.IGNORECASE,
)
_CHANGING = re.compile(
    r"current_(date|time|timestamp)|localtime(stamp)?|(now|today|random|rand)\(", re.IGNORECASE
)
_PARENTS = {
    "BinaryExpr": ("left", "right"),
    "Cast": ("expr",),
    "Ternary": ("predicate", "truthy", "falsy"),
}
_TYPED_LATER = (
    *(f'{{"{family}"' for family in ("StringExpr", "TemporalExpr", "ListExpr", "StructExpr")),
    '{"Boolean": {"IsIn"',
    '{"Sql": {"IsIn"',
    '{"Sql": {"Binary"',
    '{"Sql": {"Round"',
    '{"Sql": "ToFloat"',
)
_ONLY_THE_ROW = "an expression sees only its own row"
_NOT_ELEMENTWISE = (
    f"it does not plainly make one value of each row, and {_ONLY_THE_ROW}; take out any aggregate, "
    "window, COLUMNS or UNNEST."
)
_DEPTH_MAX = 150
_STAND_IN = "\x01column"


@dataclass(frozen=True, eq=False)
class Expression:
    """An expression whose result depends on one row alone."""

    tree: Node
    inputs: tuple[str, ...]  # As it spells them. A field is one input, such as `address.city`.

    @property
    def columns(self) -> list[str]:
        return [name for name in self.inputs if name.lower() != FILE]


@lru_cache(maxsize=1024)
def parse(sql: str) -> Expression:
    """Raise `InvalidUsage` for a wrong one, with words that can follow a colon."""
    text = _checked_text(sql)
    POLARS.check()
    import polars as pl

    try:
        tree = json.loads(pl.sql_expr(text).meta.serialize(format="json"))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, RecursionError) as error:
        raise InvalidUsage(f"{first_line(error)}; correct it.") from None
    if "Alias" in tree and re.search(rf'\s"?{re.escape(tree["Alias"][1])}"?\s*$', text):
        raise InvalidUsage(
            f"it ends with the stray name {tree['Alias'][1]!r}; add an operator, or put a name "
            "that has spaces in double quotes."
        )
    found = (node["Column"] for node in _checked_nodes(tree, 0) if "Column" in node)
    return Expression(tree, tuple(dict.fromkeys(found)))


def with_names(sql: str, new_name: Callable[[str], str]) -> str:
    """Return an expression that reads its inputs by other names. The rest keeps its spelling."""
    tree = json.dumps(parse(sql).tree)

    def rewritten(spell: Callable[[str], str], token: re.Match[str]) -> str:
        if not token["name"] or (new := new_name(name := _unquoted(token[0]))) == name:
            return token[0]
        # A type, a function or a part of a date may be spelled as a column is.
        with suppress(InvalidUsage):
            tried = parse(f'{sql[: token.start()]}"{_STAND_IN}"{sql[token.end() :]}')
            undone = json.dumps(tried.tree).replace(json.dumps(_STAND_IN), json.dumps(name))
            if _STAND_IN in tried.inputs and undone == tree:
                return spell(new)
        return token[0]

    plain, quoted = (_TOKEN.sub(partial(rewritten, spell), sql) for spell in (_as_written, _quoted))
    with suppress(InvalidUsage):  # Whether a word is a keyword depends on where it stands.
        if parse(plain).tree == parse(quoted).tree:
            return plain
    return quoted


def _as_written(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d]\w*(\.\w+)*", name) else _quoted(name)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _unquoted(text: str) -> str:
    names = re.findall(_NAME, text)
    return ".".join(n[1:-1].replace('""', '"') if n.startswith('"') else n for n in names)


def operands_of(node: Node) -> list[Node]:
    ((kind, body),) = node.items()
    if kind == "Function":
        return list(body["input"])
    return body[:1] if kind == "Alias" else [body[part] for part in _PARENTS.get(kind, ())]


def to_polars(node: Node, children: "list[pl.Expr] | None" = None) -> "pl.Expr":
    """Make an expression of a node, with other children if they are given."""
    import polars as pl

    if children is not None:
        ((kind, body),) = node.items()
        nodes = [json.loads(child.meta.serialize(format="json")) for child in children]
        parts = (
            {"input": nodes}
            if kind == "Function"
            else dict(zip(_PARENTS[kind], nodes, strict=True))
        )
        node = {kind: body | parts}
    return pl.Expr.deserialize(io.StringIO(json.dumps(node)), format="json")


def _checked_text(sql: str) -> str:
    """Return the text to parse, in which a dotted name is one name."""
    tokens = list(_TOKEN.finditer(sql))
    words = ["", *(token[0].lower() for token in tokens), ""]
    parts, done = [], 0
    for token, before, word, after in zip(tokens, words, words[1:], words[2:], strict=False):
        # Polars must find each quote's end where this does.
        is_prefixed = token["text"] and re.match(r"\w", sql[: token.start()][-1:])
        if word in ("'", '"'):
            raise InvalidUsage("a quote is not closed; close it.")
        if is_prefixed or word in ("--", "/*", ";", "$", "`", "\\", "#"):
            raise InvalidUsage(
                f"it has {before + word if is_prefixed else word} outside quotes; write one "
                "expression, without comments, with 'text' and \"column names\" in plain quotes."
            )
        if word == "select" or (before == "(" and word in ("from", "with", "table", "values")):
            raise InvalidUsage(
                f"it has a subquery, but {_ONLY_THE_ROW}; if {token[0]} is a column, put it in "
                "double quotes."
            )
        if word + after in ("over(", "last_value(", "grouping("):  # Polars may simplify them away.
            raise InvalidUsage(_NOT_ELEMENTWISE)
        if _CHANGING.fullmatch(word) or _CHANGING.fullmatch(word + after):
            raise InvalidUsage(
                f"{token[0]} would give another result when a load is repeated; use a column or "
                "a constant."
            )
        parts += [sql[done : token.start()], _rewritten(token)]
        done = token.end()
    return "".join(parts)


def _rewritten(token: re.Match[str]) -> str:
    if token["zone"]:
        return f"-> '{TIME_ZONE}{token['place']}'"
    if token["trunc"]:
        return f"concat_ws('{DATE_TRUNC}', "
    if token["name"] and len(re.findall(_NAME, token[0])) > 1:
        return _quoted(_unquoted(token[0]))
    return token[0]


def _checked_nodes(node: Node, depth: int) -> Iterator[Node]:
    if depth > _DEPTH_MAX:
        raise InvalidUsage(f"it nests over {_DEPTH_MAX} deep; use IN (...), or derive it in parts.")
    kinds = ("Column", "Literal", "Alias", "Function", *_PARENTS)
    if not (isinstance(node, dict) and next(iter(node)) in kinds and _is_elementwise(node)):
        raise InvalidUsage(_NOT_ELEMENTWISE)
    yield node
    for child in operands_of(node):
        yield from _checked_nodes(child, depth + 1)


def _is_elementwise(node: Node) -> bool:
    import polars as pl

    if "Function" not in node or "Strptime" in json.dumps(node["Function"]["function"]):
        return True  # Polars would guess a time's format from other rows, but is given one.
    alone = to_polars(node, [pl.col("x")] * len(operands_of(node)))
    with suppress(pl.exceptions.ColumnNotFoundError):
        return alone.meta.is_row_separable() and alone.meta.is_length_preserving()
    # Polars cannot say that of a function which waits for its types, so only known ones pass.
    function = node["Function"]["function"]
    return json.dumps(function).startswith(_TYPED_LATER)
