"""The Delta format alone: log, data files, actions, statistics and deletion vectors."""
