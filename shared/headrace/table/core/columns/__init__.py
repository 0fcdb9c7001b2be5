"""What follows a column when it is renamed or dropped. Nothing here commits."""
