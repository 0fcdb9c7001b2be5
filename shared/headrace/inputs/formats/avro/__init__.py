"""Avro records without a container, as messages hold them."""
