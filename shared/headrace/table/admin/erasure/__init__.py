"""Erasing keys: their values leave every file that the table keeps, of every version."""
