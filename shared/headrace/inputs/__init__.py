"""Files and Python objects as Arrow batches: formats, types and rejects."""
