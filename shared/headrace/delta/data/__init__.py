"""Data files: encoding rows as Parquet, and reading them in a table's schema."""
