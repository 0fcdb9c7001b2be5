"""Debezium's JSON change events, as upserts and deletes."""
