"""The Celery app and its tasks. The work itself is in the `headrace` library."""
