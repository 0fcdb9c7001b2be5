"""Running Redis, the workers and beat as processes. It neither parses flags nor prints."""
