"""The names of Celery's tasks and queues, and of Headrace's Redis keys."""

POLL = "headrace.poll"
LOAD = "headrace.load"
REFRESH = "headrace.refresh"
COMPACT = "headrace.compact"
CHECKPOINT = "headrace.checkpoint"
VACUUM = "headrace.vacuum"
COMPACT_SEEN_LOG = "headrace.compact_seen_log"
SURVEY = "headrace.survey"  # Beat does it itself, to find which of the last five are due.

MAINTENANCE_TASKS = (REFRESH, COMPACT, CHECKPOINT, VACUUM, COMPACT_SEEN_LOG)
MAINTENANCE_QUEUE = "headrace.maintenance"

TABLES = "headrace:tables"


def group_queue(group: int) -> str:
    return f"headrace.group.{group}"


def registration_key(table: str) -> str:
    return f"headrace:table:{table}"


def fills_key(table: str) -> str:
    return f"headrace:fills:{table}"


def failures_key(table: str) -> str:
    return f"headrace:failures:{table}"


def unfinished_key(task: str, table: str) -> str:
    return f"headrace:unfinished:{task}:{table}"


def queued_key(task: str, arguments: str) -> str:
    return f"headrace:queued:{task}:{arguments}"
