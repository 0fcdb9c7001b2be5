"""Reaching Redis, and sending Celery's tasks through it."""
