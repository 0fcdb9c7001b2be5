"""Records that commit with the rows and later expire: idempotency keys and rejects."""
