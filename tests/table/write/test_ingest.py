import threading

import pyarrow as pa
import pytest

import headrace
from headrace import Table
from headrace.inputs.batch import Batch
from headrace.table.core.fence import ShardFence, hand_over
from headrace.table.core.transaction import BEFORE_COMMIT
from headrace.table.journals.rejects import read_rejects
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.ingest import IngestPolicy, ingest
from headrace.table.write.preparing import Widening, prepare
from headrace.table.write.source import Piece, Source
from support.readers import values
from support.tables import before_next_commit, open_view, rows

SINGLY = IngestPolicy(commit_bytes=1)


class Listed(Source):
    name = "list"

    def __init__(self, path, *batches):
        self.path, self.batches, self.acknowledged = path, batches, []
        self.has_read = [threading.Event() for _ in batches]

    def read(self, at, guard):
        (start,) = min(at.values()) or (0,)
        for number in range(start, len(self.batches)):
            self.has_read[number].set()
            batch = Batch(rows=pa.Table.from_pylist(self.batches[number]), origin=f"#{number}")
            yield Piece(batch=batch, end=dict.fromkeys(at, (number + 1,)))

    def acknowledge(self, at):
        assert at[0] == open_view(self.path).state.position(0, self.name)
        self.acknowledged.append(at[0])


@pytest.fixture
def writer(path):
    Table.create(path, key="id").upsert(rows([0], v=0))
    return StandaloneWriter(open_view(path))


def three(path):
    return Listed(path, *(rows([key], v=key) for key in (1, 2, 3)))


@pytest.mark.parametrize(
    ("policy", "acknowledged"), [(IngestPolicy(), [(3,)]), (SINGLY, [(1,), (2,), (3,)])]
)
def test_pieces_share_commits_by_size_and_are_acknowledged_once_stored(
    path, writer, policy, acknowledged
):
    done = ingest(source := three(path), writer, None, policy)

    assert (done.commits, done.pieces, source.acknowledged) == (len(acknowledged), 3, acknowledged)
    assert values(path) == {0: 0, 1: 1, 2: 2, 3: 3}


def test_a_restart_commits_nothing_and_acknowledges_again(path, writer):
    ingest(three(path), writer, None, SINGLY)

    done = ingest(source := three(path), StandaloneWriter(open_view(path)), None, SINGLY)

    assert (done.commits, source.acknowledged) == (0, [(3,)])


def test_an_error_in_an_acknowledgement_commits_no_piece_again(path, writer):
    class Failing(Listed):
        def acknowledge(self, at):
            raise headrace.InvalidInput("The topic is gone.")

    source = Failing(path, rows([1], v=1), rows([2], v=2))
    with pytest.raises(headrace.InvalidInput, match="topic"):
        ingest(source, writer, None, IngestPolicy())

    assert (Table.open(path).version, values(path)) == (1, {0: 0, 1: 1, 2: 2})


def test_the_position_moves_past_a_piece_that_the_source_leaves_out(path, writer):
    class Choosy(Listed):
        def combine(self, pieces):
            return pieces[:1]

    ingest(source := Choosy(path, rows([1], v=1), rows([2], v=2)), writer, None, IngestPolicy())

    assert (source.acknowledged, values(path)) == ([(2,)], {0: 0, 1: 1})


def test_the_next_piece_is_read_during_a_commit(path, writer):
    source, was_read = three(path), []
    BEFORE_COMMIT.enable(lambda _: was_read or was_read.append(source.has_read[1].wait(30)))

    ingest(source, writer, None, SINGLY)

    assert was_read == [True]


@pytest.mark.parametrize(("keeps_read_ahead", "commits"), [(False, 1), (True, 2)])
def test_a_pause_drops_or_keeps_what_was_read_ahead(path, writer, keeps_read_ahead, commits):
    source, policy = three(path), IngestPolicy(commit_bytes=1, keeps_read_ahead=keeps_read_ahead)
    BEFORE_COMMIT.enable(lambda _: source.has_read[1].wait(30) and None)

    done = ingest(source, writer, None, policy, source.has_read[1].is_set)

    assert (done.commits, done.has_paused, len(values(path))) == (commits, True, 1 + commits)


def test_a_piece_that_the_table_cannot_take_is_refused_alone(path, writer):
    source = Listed(path, rows([1], v=1), [{"v": 2}], rows([3], v=3))

    ingest(source, writer, None, IngestPolicy())

    (kept,) = read_rejects(writer.view.storage, writer.view.state, 0)
    assert (kept.reject.origin, values(path)) == ("#1", {0: 0, 1: 1, 3: 3})


def test_without_refusals_such_a_piece_stops_its_whole_commit(path, writer):
    source = Listed(path, rows([1], v=1), [{"v": 2}])

    with pytest.raises(headrace.MissingColumn):
        ingest(source, writer, None, IngestPolicy(refuses_pieces=False))

    assert values(path) == {0: 0}


def test_a_consumer_that_is_fenced_during_its_commit_writes_nothing(path, writer, monkeypatch):
    fence = ShardFence(writer.view, 0, lambda: [0])
    before_next_commit(monkeypatch, lambda: hand_over(open_view(path), 0, 1, lambda: None))
    source = three(path)
    source.acknowledge = source.acknowledged.append

    assert ingest(source, writer, fence, SINGLY).commits == 0
    assert values(path) == {0: 0}


def test_a_consumer_begins_one_epoch_however_often_it_commits(path, writer):
    ingest(three(path), writer, ShardFence(writer.view, 0, lambda: [0]), SINGLY)

    assert writer.view.state.shard(0).epoch == 1


def test_preparing_records_that_need_a_wider_column_commits_nothing(path, writer):
    found = prepare(writer.view, [Batch(rows=pa.table({"id": [1], "v": [0.5]}))])

    assert (type(found), Table.open(path).version) == (Widening, 0)
