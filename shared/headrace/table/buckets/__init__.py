"""Dynamic buckets: which one takes a new key, and how full each is."""
