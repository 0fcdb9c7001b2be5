"""The patch cache: local copies of data files, from which single rows are cheap to read."""
