"""A seeded mix of writes and changes of schema, while the reader meets every mishap in turn."""

import random

import pytest

import headrace
from support import workload


@pytest.mark.parametrize("seed", [1, 2])
def test_each_table_ends_equal_to_its_source(mirroring, seed):
    db, chance = mirroring.db, random.Random(seed)
    db(workload.SETUP)
    mirroring.begin()

    def lose_chunks():
        for queue in mirroring.queues.values():
            queue.waiting.clear()

    mishaps = [
        mirroring.begin,
        db.drop_connections,
        lambda: db.drop_connections("walsender"),
        lambda: mirroring.held.add(chance.choice(workload.TABLES)),
        mirroring.held.clear,
        lose_chunks,
    ]
    with workload.mixed_load(lambda: db.url, seed, change_share=0.04) as committed:
        for goal in range(30, 500, 30):
            mirroring.until(lambda goal=goal: len(committed) >= goal)
            chance.choice(mishaps)()
    mirroring.held.clear()
    mirroring.settle()

    assert sum(statement.startswith(("ALTER", "TRUNCATE")) for statement in committed) > 3
    for table in workload.TABLES:
        mirroring.assert_equal(table)
        assert headrace.Table.open(mirroring.path(table)).verify(source=True).problems == ()
