"""A default install has no pandas. If it is there, pyarrow imports it, which slows each start."""

raise ModuleNotFoundError("No module named 'pandas'", name="pandas")
