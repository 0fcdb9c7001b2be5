"""The write path, from a source to a commit."""
