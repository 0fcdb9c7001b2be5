"""Consumers of the feed, for tests."""

from headrace.feed.subscription import open_broker
from support.tables import open_view


class Replica:
    """Applies events to dictionaries, and insists that each makes sense where it comes."""

    def __init__(self, before_images=True):
        self.tables, self.events, self._before_images = {}, [], before_images
        self._key = "id"

    def apply(self, batch):
        if batch.kind == "syncpoint":
            return
        rows = self.tables.setdefault(batch.table, {})
        if batch.kind == "schema":
            names = batch.rows.column_names[:-1]
            self._key = batch.renamed.get(self._key, self._key)
            for key, row in rows.items():
                kept = {
                    batch.renamed.get(n, n): v for n, v in row.items() if n not in batch.dropped
                }
                rows[key] = {name: kept.get(name) for name in names}
        previous = None
        for row in batch.rows.to_pylist():
            change, key = row.pop("_change_type"), row[self._key]
            self.events.append((batch.version, change, key))
            assert (key in rows) == (change != "insert")
            if self._before_images:
                assert (previous == ("update_preimage", key)) == (change == "update_postimage")
                assert change in ("insert", "update_postimage") or rows[key] == row
            if change == "delete":
                del rows[key]
            elif change != "update_preimage":
                rows[key] = row
            previous = change, key
        assert previous is None or previous[0] != "update_preimage"

    def consume(self, batches):
        for batch in batches:
            self.apply(batch)
            batch.ack()
        return self


def broker_of(clock, *paths, **keywords):
    """Return a broker that no thread drives, of tables named by their folders."""
    return open_broker(
        {path.name: open_view(path, clock) for path in paths}, clock=clock, **keywords
    )


def settle(broker):
    while broker.step():
        assert broker.quota.used <= broker.quota.size


def drive(broker):
    """Yield batches as a consumer that is slower than the scans gets them."""
    while settle(broker) or (batch := broker.take()):
        yield batch
