"""Committing other columns, with the data files and the journals that go with them."""
