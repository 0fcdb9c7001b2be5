"""A digest of a write's content, by which a repeat is told from a reused idempotency key."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.delta.schema import nested_types
from headrace.inputs.batch import Batch, Operation
from headrace.inputs.fit.shaping.steps import without_secrets
from headrace.inputs.roles import Roles
from headrace.inputs.shaping import Shaping
from headrace.inputs.values.arrays import one_chunk, to_mask
from headrace.inputs.values.kinds import is_sequence
from headrace.inputs.values.plain_arrays import map_entries, simplify

Kept = TypeVar("Kept")


class _Joining(Enum):
    """How a part of the whole is made from that part of each chunk."""

    END_TO_END = auto()
    SAME = auto()  # Each chunk has the same, such as a name.
    LISTED = auto()  # Each chunk has a list as Python prints it.


class _Part(NamedTuple):
    """Some bytes that are digested, after their length."""

    place: tuple[int, ...]  # Parts are digested in the order of their places.
    content: bytes
    joining: _Joining = _Joining.END_TO_END


class KeptFingerprint:
    """A write's fingerprint, which is worked out again only if the table's shaping changes."""

    def __init__(self) -> None:
        self._kept: tuple[Shaping, str] | None = None

    def under(self, shaping: Shaping, digest: Callable[[], str]) -> str:
        if self._kept is None or self._kept[0] != shaping:
            self._kept = shaping, digest()
        return self._kept[1]


def fingerprint(batches: Sequence[Batch], roles: Roles | None = None) -> str:
    """Digest the values, whatever their chunks, column order, integer width or string layout.

    It is stored, and guesses can be tried against it. So it takes in none of the roles' secrets.
    """
    digest = hashlib.sha256()
    for batch in batches:
        for part in _parts_of(batch, roles):
            digest.update(len(part.content).to_bytes(8, "little"))
            digest.update(part.content)
    return digest.hexdigest()[:32]


def fingerprint_in_chunks(
    operation: Operation,
    chunks: Iterable[pa.Table],
    put_aside: Callable[[bytes], Kept],
    take_back: Callable[[Kept], pa.Buffer],
    roles: Roles | None = None,
) -> str:
    """Return the fingerprint that chunks of one schema, none empty, would have as one batch.

    The digest goes column by column, so each chunk's parts are put aside until their turn.
    """
    kept: dict[tuple[int, ...], list[Kept]] = defaultdict(list)
    sizes: Counter[tuple[int, ...]] = Counter()
    endings: dict[tuple[int, ...], bytes] = {}
    for rows in chunks:
        for place, content, joining in _parts_of(Batch(rows=rows, operation=operation), roles):
            if joining is _Joining.LISTED:
                content, endings[place] = (b", " if place in kept else b"[") + content[1:-1], b"]"
            if joining is not _Joining.SAME or place not in kept:
                kept[place].append(put_aside(content))
                sizes[place] += len(content)
    digest = hashlib.sha256()
    for place in sorted(kept):
        ending = endings.get(place, b"")
        digest.update((sizes[place] + len(ending)).to_bytes(8, "little"))
        for each in kept[place]:
            digest.update(take_back(each))
        digest.update(ending)
    return digest.hexdigest()[:32]


def _parts_of(batch: Batch, roles: Roles | None) -> Iterator[_Part]:
    batch = without_secrets(batch, roles) if roles else batch
    yield _Part((), batch.operation.encode(), _Joining.SAME)
    columns = zip(batch.rows.column_names, batch.rows.columns, strict=True)
    for rank, (name, column) in enumerate(sorted(columns, key=lambda named: named[0])):
        yield _Part((rank, 0), name.encode(errors="surrogatepass"), _Joining.SAME)
        yield _Part((rank, 1), batch.given.get(name, np.ones(len(column), np.bool_)).tobytes())
        yield from _parts_of_values((rank, 2), one_chunk(column))


def _parts_of_values(place: tuple[int, ...], values: pa.Array) -> Iterator[_Part]:
    values = simplify(values)
    kind = values.type
    if any(map(pa.types.is_union, nested_types(kind))):
        yield _Part(place, repr(values.to_pylist()).encode(errors="surrogatepass"), _Joining.LISTED)
        return
    yield _Part(place, to_mask(values.is_null()).tobytes())
    values = values.drop_null()
    if len(values) == 0:
        return
    first, second = (*place, 0), (*place, 1)
    if pa.types.is_map(kind):
        yield from _parts_of_values(first, map_entries(values))
    elif is_sequence(kind):
        yield _Part(first, pc.list_value_length(values).to_numpy().astype("<i8").tobytes())
        yield from _parts_of_values(second, values.flatten())
    elif pa.types.is_struct(kind):
        fields = sorted(zip(kind, values.flatten(), strict=True), key=lambda f: f[0].name)
        for rank, (field, child) in enumerate(fields):
            yield _Part((*place, rank, 0), field.name.encode(), _Joining.SAME)
            yield from _parts_of_values((*place, rank, 1), child)
    elif pa.types.is_floating(kind) or pa.types.is_integer(kind):
        wide = values.to_numpy().astype("<f8" if pa.types.is_floating(kind) else "<i8")
        yield _Part(first, wide.tobytes())
    elif pa.types.is_temporal(kind):
        yield _Part(first, getattr(kind, "unit", "day").encode(), _Joining.SAME)
        whole = values.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        yield from _parts_of_values(second, whole)
    else:
        raw = (values if kind == pa.binary() else values.cast(pa.string())).cast(pa.binary())
        yield _Part(first, pc.binary_length(raw).to_numpy().astype("<i8").tobytes())
        listed = pa.ListArray.from_arrays([0, len(raw)], raw)
        yield _Part(second, pc.binary_join(listed, pa.scalar(b""))[0].as_py())
