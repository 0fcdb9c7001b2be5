"""The bytes of a stored run or forwarding: arrays to map, a JSON footer, and its length."""

import base64
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import xxhash
from pyroaring import BitMap

from headrace.table.index.forwarding import FileOrigin, Forwarding
from headrace.table.index.index_run import Covered, Directory, Draft, Run

_WORD_BYTES = 8


def write_run(path: Path, draft: Draft) -> Iterator[None]:
    """Write the directory, the records and the sequences' Arrow streams, pausing between slices."""
    words, entries, streams = 0, 0, []
    written: list[tuple[int, int, int]] = []  # Each part's place, size and checksum.
    with path.open("wb") as file, tempfile.TemporaryFile(dir=path.parent) as sequences:
        for some in draft.slices():
            records_at = draft.directory.size + 3 * entries
            for at, part in [(words, some.words), (records_at, some.records.ravel())]:
                start = file.seek(_WORD_BYTES * at)
                written.append((start, file.write(part.data), xxhash.xxh3_64_intdigest(part.data)))
            words, entries = words + len(some.words), entries + len(some.records)
            if some.sequence and len(some.records):
                stream = _encode_columns(some.sequence)
                streams.append((sequences.write(stream), xxhash.xxh3_64_intdigest(stream)))
            if words < draft.directory.size:
                # A child that is forked during the pause must inherit nothing to write.
                file.flush()
                sequences.flush()
                yield
        at = file.tell()
        for size, checksum in streams:
            written.append((at, size, checksum))
            at += size
        sequences.seek(0)
        shutil.copyfileobj(sequences, file)
        files = [[name, _encode_rows(rows)] for name, rows in draft.files]
        sizes = [size for size, _ in streams]
        footer = {"directory": draft.directory, "entries": entries, "sequences": sizes}
        _write_footer(file, footer | {"files": files, "version": draft.version})
    _check_parts(path, written)


def _check_parts(path: Path, written: list[tuple[int, int, int]]) -> None:
    """A pause may last for hours, and the file's own checksum would vouch for any damage in it."""
    with pa.memory_map(str(path)) as source:
        content = memoryview(source.read_buffer())
    if any(xxhash.xxh3_64_intdigest(content[at : at + size]) != sum_ for at, size, sum_ in written):
        raise OSError(f"{path} has changed while it was being written")


def read_run(path: Path, content: pa.Buffer) -> Run:
    footer = _read_footer(content)
    directory = Directory(*footer["directory"])
    words = np.frombuffer(content, np.uint64, directory.size + 3 * footer["entries"])
    at, sequence = words.nbytes, []
    for size in footer["sequences"]:
        sequence.append(pa.ipc.open_stream(content.slice(at, size)).read_next_batch().columns)
        at += size
    return Run(
        [Covered(name, _decode_rows(rows)) for name, rows in footer["files"]],
        directory,
        words[: directory.size],
        words[directory.size :].reshape(-1, 3),
        sequence,
        footer["version"],
        path,
        content,
    )


def write_forwarding(path: Path, forwarding: Forwarding) -> None:
    with path.open("wb") as file:
        for origin in forwarding.origins:
            file.write(origin.targets.data)
        origins = [[o.path, _encode_rows(o.rows), len(o.targets)] for o in forwarding.origins]
        footer = {"origins": origins, "outputs": forwarding.outputs, "version": forwarding.version}
        _write_footer(file, footer)


def read_forwarding(path: Path, content: pa.Buffer) -> Forwarding:
    footer, at, origins = _read_footer(content), 0, []
    for name, rows, count in footer["origins"]:
        targets = np.frombuffer(content, np.uint32, count, at)
        origins.append(FileOrigin(name, _decode_rows(rows), targets))
        at += targets.nbytes
    return Forwarding(origins, footer["outputs"], footer["version"], path, content)


def _encode_columns(columns: list[pa.Array]) -> pa.Buffer:
    batch = pa.record_batch(columns, names=[str(number) for number in range(len(columns))])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _encode_rows(rows: BitMap) -> str:
    return base64.b64encode(BitMap(rows).serialize()).decode()  # Copying it finds its ranges.


def _decode_rows(text: str) -> BitMap:
    return BitMap.deserialize(base64.b64decode(text))


def _write_footer(file: BinaryIO, footer: dict[str, Any]) -> None:
    size = file.write(json.dumps(footer).encode())
    file.write(size.to_bytes(_WORD_BYTES, "little"))


def _read_footer(content: pa.Buffer) -> Any:
    end = len(content) - _WORD_BYTES
    size = int.from_bytes(content.slice(end).to_pybytes(), "little")
    return json.loads(content.slice(end - size, size).to_pybytes())
