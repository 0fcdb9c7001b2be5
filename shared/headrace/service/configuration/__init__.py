"""`headrace.toml`: reading it, checking it, and following it as it changes."""
