"""Work for other processes, which must be able to import it."""

import random

from headrace import Table
from support.tables import rows


def write_overlapping_keys(path, writer, writes, start):
    table, keys = Table.open(path), random.Random(writer)
    start.wait()
    history = []
    for number in range(writes):
        batch = rows(keys.sample(range(300), 60), v=f"{writer}.{number}", p=keys.choice("ab"))
        history.append((table.upsert(batch).version, batch))
    return history
