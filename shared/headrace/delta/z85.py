"""Z85, the text encoding of inline deletion vectors and of their files' ids.

The standard library has it only from Python 3.13, and a byte at a time.
"""

import numpy as np

_ALPHABET = np.frombuffer(
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
    np.uint8,
)
_DIGITS = np.zeros(256, np.uint64)
_DIGITS[_ALPHABET] = np.arange(85)
_PLACES = 85 ** np.arange(4, -1, -1, dtype=np.uint64)


def encode(content: bytes) -> str:
    """Encode bytes, padded with zeros to a multiple of four."""
    words = np.frombuffer(content + bytes(-len(content) % 4), ">u4")
    return bytes(_ALPHABET[words[:, None] // _PLACES % 85]).decode("ascii")


def decode(text: str) -> bytes:
    digits = _DIGITS[np.frombuffer(text.encode("ascii"), np.uint8)].reshape(-1, 5)
    return bytes((digits @ _PLACES).astype(">u4").tobytes())
