"""Renaming and dropping columns, and reading declarations that still have the old names."""
