"""Keeping processes running, the embedded Redis among them."""
