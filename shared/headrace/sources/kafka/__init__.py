"""Kafka as a source. A table keeps its own offsets, and no consumer group has any."""
