"""Fitting records to a table's types: casting, inference and widening."""
