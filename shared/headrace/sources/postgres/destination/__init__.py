"""The lake's side of a mirror: its tables, their columns, and what it has on record."""
