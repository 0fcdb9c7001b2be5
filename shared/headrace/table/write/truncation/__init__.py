"""Truncation: the control event that takes all rows of some shards, between two pieces."""
