"""Push some orders to the cluster that `headrace up` runs in this folder, or HEADRACE_REDIS_URL."""

import datetime as dt
import uuid

import headrace


def now():
    return dt.datetime.now(dt.UTC)


def deliver(push, rows):
    """A key of its own makes a batch safe to send again, whatever became of it."""
    key = str(uuid.uuid4())
    while True:
        try:
            result = push("orders", rows, idempotency_key=key).wait(timeout=60)
        except (headrace.InboxFull, headrace.ReceiptLost) as error:
            print(f"Sending again: {error}")
        else:
            counts = (
                f"{result.inserted} inserted, {result.updated} updated, {result.deleted} deleted"
            )
            print(f"Version {result.version}: {counts}")
            return


with headrace.connect() as client:
    deliver(client.upsert, [{"id": n, "status": "new", "updated_at": now()} for n in range(100)])
    deliver(client.patch, [{"id": 1, "status": "shipped", "updated_at": now()}])
    deliver(client.delete, [{"id": 2, "updated_at": now()}])
