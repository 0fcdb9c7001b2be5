"""Pushes, from a producer through Redis to a commit and a receipt."""
