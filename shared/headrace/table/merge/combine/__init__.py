"""Aggregates and sequence groups, which merge a row column by column. Begin with `rule`."""
