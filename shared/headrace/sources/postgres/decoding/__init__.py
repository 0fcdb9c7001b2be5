"""From the messages and the text that PostgreSQL sends to batches. It does no I/O."""
