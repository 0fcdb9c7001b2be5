"""The `headrace` command. It parses, calls the library and prints."""
