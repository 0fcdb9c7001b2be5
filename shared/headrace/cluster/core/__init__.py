"""What every part of a cluster shares: names, settings, and the records in Redis."""
