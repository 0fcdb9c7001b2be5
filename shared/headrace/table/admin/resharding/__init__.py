"""Changing the number of a table's shards, while writes go on."""
