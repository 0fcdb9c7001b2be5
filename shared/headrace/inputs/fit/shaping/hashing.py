"""HMAC-SHA256 of cells, by a key that only the environment has."""

import hmac
import os

import numpy as np
import pyarrow as pa

from headrace.errors import InvalidUsage
from headrace.forking import POLARS
from headrace.inputs.fit.shaping.columns import Part, joined, parts_of, text_of
from headrace.inputs.shaping import Shaping
from headrace.inputs.values.arrays import Mask, to_mask
from headrace.inputs.values.plain_arrays import are_given

KEY_VARIABLE = "HEADRACE_HASH_KEY"
_CHECKED = b"\xffheadrace key check"  # No text is spelled so.
_FEW_CELLS = 1000  # For these, importing Polars would take longer than hashing them one by one.


class HashKeyError(InvalidUsage):
    """The key is missing or wrong. No input is at fault, so a worker keeps it and tries again."""


def key_check() -> str:
    """Return what a table stores to know the environment's key again."""
    return hmac.digest(_key().encode(), _CHECKED, "sha256").hex()[:16]


def check_key(shaping: Shaping) -> None:
    if shaping.hash and key_check() != shaping.hash_key_check:
        raise HashKeyError(
            f"{KEY_VARIABLE} is not the key with which the table has hashed "
            f"{', '.join(shaping.hash)}; set it to that key, or use a new table."
        )


def hashed(column: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, Mask]:
    """Return the digests in hex, and the rows whose value has no text, such as a list."""
    parts, lacks_text = [], np.zeros(len(column), np.bool_)
    for rows, values in parts_of(column):
        text = values if values.type == pa.binary() else text_of(values)
        lacks_text[rows] = are_given(values) & to_mask(text.is_null())
        parts.append(Part(rows, _digests(text)))
    return joined(parts, len(column)), lacks_text


def _digests(text: pa.Array) -> pa.Array:
    key = _key()
    if len(text) <= _FEW_CELLS:
        cells, secret = text.cast(pa.binary()).to_pylist(), key.encode()
        digests = [None if c is None else hmac.digest(secret, c, "sha256").hex() for c in cells]
        return pa.array(digests, pa.string())
    POLARS.check()
    import polars
    import polars_hash

    frame = polars.Series("text", text).to_frame()
    found = frame.select(polars_hash.col("text").chash.hmac_sha256(key=key))
    return found.to_series().to_arrow().cast(pa.string())


def _key() -> str:
    if not (key := os.environ.get(KEY_VARIABLE)):
        raise HashKeyError(
            f"The table hashes columns, and {KEY_VARIABLE} is not set; set it to the table's "
            "secret key, for every process that writes."
        )
    if key != key.encode(errors="replace").decode():
        raise HashKeyError(f"{KEY_VARIABLE} is not valid text; use hex or base64.")
    return key
