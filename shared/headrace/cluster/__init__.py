"""Everything that touches Redis or Celery."""
