"""Finding the files that have landed, logging them, and clearing them away once loaded."""
