"""Single values and their spellings, in text, JSON and Python."""
