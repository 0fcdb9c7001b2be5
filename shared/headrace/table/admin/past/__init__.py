"""A table's earlier versions: their commits, a row's changes in them, and restoring one."""
