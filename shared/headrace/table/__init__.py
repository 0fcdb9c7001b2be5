"""A Delta table with one row per key: merge rules, key index, buckets and state."""
