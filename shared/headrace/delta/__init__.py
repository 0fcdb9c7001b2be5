"""The Delta format alone: storage, log, actions, statistics and deletion vectors."""
