"""Keeping a table quick, small and sound: compaction, checkpoints, vacuum and verify."""
