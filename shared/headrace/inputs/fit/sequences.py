"""The type of a sequence, and the text that is refused as one because its order is in doubt."""

import shlex

import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import TIMESTAMP
from headrace.errors import InvalidInput
from headrace.inputs.batch import Notation
from headrace.inputs.fit.casting import plain_times
from headrace.inputs.fit.inference import common_type, infer_type, storable_type
from headrace.inputs.values import text_values
from headrace.inputs.values.kinds import is_moment, is_number
from headrace.inputs.values.plain_arrays import has_value, simplify
from headrace.inputs.values.text_values import matches, parse_text, without_null_spellings

types = pa.types

_MONTH = (
    "(?i:jan|january|feb|february|mar|march|apr|april|may|june?|july?|aug|august|sept?|september"
    "|oct|october|nov|november|dec|december)"
)
_BASE64 = "[A-Za-z0-9+/]"
# Text that stands for a time, a number or a position, and that may sort otherwise.
_MISLEADING = "|".join(
    [
        r"\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?([ T,].*)?",
        rf"(.*[^A-Za-z])?{_MONTH}[-/ .,]*\d\d?\D?\d.*|(.*\s)?{_MONTH}\.? +\d.*",
        r"(.*\s)?\d\d?\.?[-/ ](de )?\pL{3,}\.?[-/ ](de )?\d\d(\d\d)?(\s.*)?",  # In any language.
        # A clock with the name of a zone, or of a half of the day.
        r".*\d:\d\d([\d.]*\s\pL[\pL./_ ]*|[AaPp][Mm]|[\d.]*Z?\[[A-Za-z/_]+\])",
        r"(.*\s)?\pL{2,}\.?\s\d\d?:\d\d(:\d\d)?",
        r"\d{8}T\d{6}[\d.]*[-+][\d:]+",
        r"-?\d+\.?\d*[eE][-+]\d+",
        r"[-+]?[\d.]+,[\d.,]+",
        r"[0-9A-F]{1,8}/[0-9A-F]{1,8}",  # PostgreSQL's positions.
        rf"({_BASE64}{{4}})*({_BASE64}{{2}}==|{_BASE64}{{3}}=)",  # Debezium's bytes and decimals.
    ]
)


def infer_sequence_type(name: str, values: pa.Array, notation: Notation) -> pa.DataType:
    """One bad cell must not make a sequence text, and text must have an order that is plain."""
    kind = infer_type(name, values, notation, is_key=False)
    values = simplify(values)
    if kind != pa.string():
        return kind
    if types.is_union(values.type):
        members = [values.field(code) for code in range(values.type.num_fields)]
        ordered = [m for m in members if (is_number(m.type) or is_moment(m.type)) and has_value(m)]
        return common_type([storable_type(name, m.type) for m in ordered]) if ordered else kind
    cells = without_null_spellings(values).drop_null()
    if len(cells) == 0:
        return kind if notation is Notation.TYPED else pa.null()
    is_one_width = len(pc.utf8_length(cells).unique()) == 1
    is_iso = pc.all(matches(cells, f"{text_values.DATE}.*")).as_py()
    if not (notation is Notation.TYPED or is_iso or (is_one_width and len(cells[0].as_py()) > 1)):
        for pattern in (text_values.NUMBER, f"{text_values.ZONED_TIME}|{text_values.LOCAL_TIME}"):
            if 2 * len(fitting := cells.filter(matches(cells, pattern))) >= len(cells):
                return infer_type(name, fitting, Notation.CSV, is_key=False)
    check_text_order(name, cells)
    return kind


def check_text_order(name: str, cells: pa.Array) -> None:
    """Raise for a sequence's text that looks like a time or a number, but cannot be read as one."""
    doubtful = cells.filter(matches(cells, _MISLEADING))
    if len(doubtful):
        plain = text_values.cut_to_microseconds(plain_times(doubtful))
        doubtful = doubtful.filter(parse_text(plain, TIMESTAMP, declared=False).is_null())
    if len(doubtful):
        raise doubtful_order(name, doubtful[0].as_py())


def doubtful_order(name: str, example: str) -> InvalidInput:
    flag = shlex.quote(f"{name}=string")
    return InvalidInput(
        f"The sequence column {name!r} holds values such as {example[:40]!r}, which may sort "
        f"wrongly as text; use numbers or ISO times, or declare --type {flag} (with 'headrace "
        "alter', if the table is there already)."
    )
