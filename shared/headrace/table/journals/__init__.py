"""Records that commit with the rows, such as tombstones, idempotency keys and rejects."""
