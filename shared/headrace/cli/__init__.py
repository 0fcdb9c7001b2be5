"""The `headrace` command, and the supervisor that runs the service as processes."""
