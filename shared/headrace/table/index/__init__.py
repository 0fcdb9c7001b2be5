"""The key index, a local cache from each key to its row's file and position."""
