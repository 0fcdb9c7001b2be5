import pyarrow as pa
import pytest

import headrace
from headrace import Table
from headrace.delta import vectors, z85
from support.files import actions
from support.readers import READERS
from support.tables import rows

NO_REWRITE = {"compact_masked_percent": 100}


def test_z85_matches_the_example_of_its_specification():
    content = bytes([0x86, 0x4F, 0xD2, 0x6F, 0xB5, 0x59, 0xF7, 0x5B])

    assert (z85.encode(content), z85.decode("HelloWorld")) == ("HelloWorld", content)


def storage_types(path, version):
    return sorted(add["deletionVector"]["storageType"] for add in actions(path, version, "add"))


@pytest.mark.parametrize("read", READERS)
def test_small_vectors_are_inline_and_large_ones_share_a_file(path, read):
    table = Table.create(path, key="id", options=NO_REWRITE | {"target_row_num": 4000})
    table.upsert(pa.table({"id": range(12_000)}))
    gone = [*range(0, 8000, 3), 8000, 8002, 11_999]

    table.delete(rows(gone))

    assert storage_types(path, 1) == ["i", "u", "u"]
    assert len(list((path / "_dv").iterdir())) == 1
    assert sorted(read(path)["id"].to_pylist()) == sorted(set(range(12_000)) - set(gone))


def test_past_the_level_at_which_readers_hang_vectors_are_inline(path):
    files = vectors.ON_DISK_MAX + 400
    table = Table.create(path, key="id", options={"target_row_num": 1200})
    table.upsert(pa.table({"id": range(1200 * files)}))

    table.delete(pa.table({"id": range(0, 1200 * files, 2)}))

    assert storage_types(path, 1).count("u") == vectors.ON_DISK_MAX
    assert [len(read(path)) for read in READERS] == [600 * files] * 3


def test_a_damaged_vector_is_noticed(path):
    table = Table.create(path, key="id", options=NO_REWRITE)
    table.upsert(pa.table({"id": range(4000)}))
    table.delete(rows(range(0, 4000, 3)))
    (file,) = (path / "_dv").iterdir()
    content = bytearray(file.read_bytes())
    content[500] ^= 1
    file.write_bytes(content)

    with pytest.raises(headrace.CorruptTable, match="checksum"):
        Table.open(path).to_arrow()
