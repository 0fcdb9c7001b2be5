import shutil

import pyarrow as pa
import pytest
from deltalake import DeltaTable

import headrace
from headrace import Table
from headrace.delta import vectors
from headrace.delta.log.log import BEFORE_COMMIT
from support.files import actions, age, data_files
from support.readers import READERS
from support.tables import before_next_commit, rows

NO_REWRITE = {"compact_masked_percent": 100}


def test_z85_matches_the_example_of_its_specification():
    content = bytes([0x86, 0x4F, 0xD2, 0x6F, 0xB5, 0x59, 0xF7, 0x5B])

    assert (vectors.encode_z85(content), vectors.decode_z85("HelloWorld")) == (
        "HelloWorld",
        content,
    )


def storage_types(path, version):
    return sorted(add["deletionVector"]["storageType"] for add in actions(path, version, "add"))


def vector_files(path):
    return set(path.glob("deletion_vector_*.bin"))


def forms(path):
    """Return `inline`, or else the prefix, for each live vector."""
    live = {}
    for version in range(Table.open(path).version + 1):
        for remove in actions(path, version, "remove"):
            del live[remove["path"]]
        live |= {add["path"]: add.get("deletionVector") for add in actions(path, version, "add")}
    return sorted(
        "inline" if vector["storageType"] == "i" else vector["pathOrInlineDv"][:-20]
        for vector in filter(None, live.values())
    )


def ids(found):
    return sorted(found["id"].to_pylist())


@pytest.mark.parametrize(
    ("options", "expected"), [({}, ["", "", ""]), ({"inline_vectors": True}, ["", "", "inline"])]
)
def test_a_commits_vectors_share_a_file_that_has_no_prefix(path, options, expected):
    table = Table.create(path, key="id", options=NO_REWRITE | {"target_row_num": 4000} | options)
    table.upsert(pa.table({"id": range(12_000)}))
    gone = [*range(0, 8000, 3), 8000, 8002, 11_999]

    table.delete(rows(gone))

    assert (forms(path), len(vector_files(path))) == (expected, 1)
    for read in READERS:
        assert ids(read(path)) == sorted(set(range(12_000)) - set(gone))


def test_past_the_level_at_which_readers_hang_vectors_are_inline(path):
    files = 700
    table = Table.create(path, key="id", options={"target_row_num": 1200})
    table.upsert(pa.table({"id": range(1200 * files)}))

    table.delete(pa.table({"id": range(0, 1200 * files, 2)}))

    assert storage_types(path, 1).count("u") == 300
    assert [len(read(path)) for read in READERS] == [600 * files] * len(READERS)


def test_a_damaged_vector_is_noticed(path):
    table = Table.create(path, key="id", options=NO_REWRITE)
    table.upsert(pa.table({"id": range(4000)}))
    table.delete(rows(range(0, 4000, 3)))
    (file,) = vector_files(path)
    content = bytearray(file.read_bytes())
    content[500] ^= 1
    file.write_bytes(content)

    with pytest.raises(headrace.CorruptTable, match="checksum"):
        Table.open(path).to_arrow()


def test_compact_says_when_the_limit_keeps_vectors_inline_and_moves_them_once_it_is_lifted(
    cli, path
):
    options = {"target_row_num": 20_000, "max_vectors_on_disk": 1}
    table = Table.create(path, key="id", options=options)
    table.upsert(pa.table({"id": range(60_000)}))
    table.delete(rows([0, 20_000, 40_000]))

    assert "vectors of 2 files" in cli("compact", path).stdout
    assert (forms(path), table.version) == (["", "inline", "inline"], 1)

    cli("alter", path, "--set", "max_vectors_on_disk=none")

    assert cli.json("compact", path)["vectors_rewritten"] == 2
    assert forms(path) == ["", "", ""]


OLD_IDS = sorted(set(range(40_000)) - {*range(0, 6000, 3), 20_000})


@pytest.fixture(scope="module")
def old_original(tmp_path_factory, released):
    """The release's table, with a vector of each form on files that are not worth compacting."""
    path = tmp_path_factory.mktemp("old") / "table"
    program = """
        options = {"target_row_num": 20_000, "change_data_feed": True}
        table = Table.create(sys.argv[1], key="id", options=options)
        table.upsert([{"id": key} for key in range(40_000)])
        table.delete([{"id": key} for key in [*range(0, 6000, 3), 20_000]])
    """
    released.run(program, path)
    return path


@pytest.fixture
def old(old_original, path):
    shutil.copytree(old_original, path)
    assert forms(path) == ["_dv", "inline"]
    return Table.open(path)


def test_compact_rewrites_the_releases_vectors_once_and_no_data(cli, path, old):
    files = data_files(path)
    assert ids(old.to_arrow()) == OLD_IDS

    assert cli("compact", path).stdout.startswith("Rewrote 2 deletion vectors,")

    assert (forms(path), data_files(path)) == (["", ""], files)
    for read in READERS:
        assert ids(read(path)) == OLD_IDS
    version = old.version
    assert cli("compact", path).stdout == "No file is worth rewriting.\n"
    assert (old.version, len(vector_files(path)), old.verify().ok) == (version, 1, True)


def test_rewritten_vectors_are_no_change_to_either_feed(path, old):
    first = old.version + 1
    old.compact()
    old.upsert(rows([0]))

    assert forms(path) == ["", ""]
    assert ids(pa.table(DeltaTable(path).load_cdf(first).read_all())) == [0]
    assert [
        row["id"] for b in headrace.subscribe(path, since=first) for row in b.rows.to_pylist()
    ] == [0]


def test_vacuum_deletes_the_releases_vectors_once_no_version_needs_them(path, old):
    shutil.copy(next(path.glob("_dv/*")), path / "_dv" / "deletion_vector_orphan.bin")
    age(path, 7200)
    old.vacuum(0, force=True)
    assert len(list(path.glob("_dv/*"))) == 1

    old.compact()
    old.vacuum(0, force=True)

    assert (list(path.glob("_dv/*")), ids(old.to_arrow())) == ([], OLD_IDS)


def test_a_delete_that_overtakes_the_rewriting_of_vectors_holds(path, old, monkeypatch):
    before_next_commit(monkeypatch, lambda: Table.open(path).delete(rows([1])))

    old.compact()

    assert (forms(path), ids(old.to_arrow())) == (["", ""], OLD_IDS[1:])
    assert len(vector_files(path)) == 2  # The delete's, and the second attempt's.


@pytest.mark.parametrize(
    ("failure", "kept"), [(headrace.StorageError, 0), (headrace.CommitUnknown, 1)]
)
def test_rewritten_vectors_outlast_a_failure_only_if_the_commit_may_have_landed(
    path, old, failure, kept
):
    def fail(storage, actions):
        if any("add" in action for action in actions):
            raise failure("The store is away.")

    BEFORE_COMMIT.enable(fail)

    with pytest.raises(failure):
        old.compact()

    assert (forms(path), len(vector_files(path))) == (["_dv", "inline"], kept)
