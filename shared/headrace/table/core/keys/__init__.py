"""Keys: their hashes, their order, and how they are divided into shards."""
