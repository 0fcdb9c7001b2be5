"""Where `celery -A headrace_workers` looks for the app."""

from headrace_workers.app import app as app
