"""Changing a table as a whole: declaring, altering, adopting, repairing and replaying."""
