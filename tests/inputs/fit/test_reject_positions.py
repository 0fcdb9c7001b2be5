import pyarrow as pa

from headrace.inputs.batch import Batch, Reject
from headrace.inputs.fit.conform import conform
from headrace.inputs.roles import Roles

SCHEMA = pa.schema({"id": pa.int64(), "v": pa.int64()})


def test_a_replayable_row_knows_its_reject_among_equal_and_unparsed_ones():
    rows = pa.table({"id": [1, None, 3, None], "v": [1, 2, 3, 4]})
    batch = Batch(rows=rows, unparsed=[Reject("", 3, "It is broken.", "{")])

    changes = conform([batch, batch], SCHEMA, Roles(key=["id"]))

    assert [reject.line for reject in changes.rejects] == [2, 3, 4, 2, 3, 4]
    assert changes.rejects[:3] == changes.rejects[3:]
    assert [found.positions.tolist() for found in changes.replayable] == [[0, 2], [3, 5]]
