"""Comparing a full export with a table, so that only the differences are written."""
