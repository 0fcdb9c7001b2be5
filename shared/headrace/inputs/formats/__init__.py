"""Reading files: CSV, JSON, Parquet, Arrow and change data."""
