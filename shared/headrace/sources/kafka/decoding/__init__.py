"""Turning messages into a batch: their values, their keys, and what the broker knows of them."""
