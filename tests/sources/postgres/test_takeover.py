"""A reader that takes the slot over from another."""

from contextlib import closing

from headrace.sources.postgres.server.slot import Stream, log_end, read_slot
from headrace.sources.postgres.session import Session


def test_it_goes_by_what_the_other_recorded_while_it_waited_for_the_slot(db, mirroring):
    db("CREATE TABLE t (id int PRIMARY KEY)")
    mirroring.start()
    mirror = mirroring.reader.mirror

    with closing(Session(mirror)) as waiting, closing(Stream(mirror.url, waiting.slot)) as stream:
        before = log_end(waiting.connection)
        mirroring.after("INSERT INTO t VALUES (1)")
        mirroring.until(lambda: read_slot(waiting.connection, waiting.slot).confirmed > before)
        mirroring.stop()

        record, confirmed = waiting.take_slot(stream, mirroring.notes.append, afresh=False)

    assert record.floor >= confirmed > before
