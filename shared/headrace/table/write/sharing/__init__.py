"""How several groups write one table: one decodes the input, and each commits its own shards."""
