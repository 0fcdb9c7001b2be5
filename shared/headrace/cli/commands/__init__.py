"""What each command does: it calls the library, and prints."""
