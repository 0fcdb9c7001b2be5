"""The names of Celery's tasks and queues, and of Headrace's Redis keys."""

# Public: other programs send these.
UPSERT = "headrace.upsert"
PATCH = "headrace.patch"
DELETE = "headrace.delete"

POLL = "headrace.poll"
LOAD = "headrace.load"
DRAIN = "headrace.drain"
CONSUME = "headrace.consume"
RECONCILE = "headrace.tend"
MOVE = "headrace.move"
RESHARD = "headrace.reshard"
REFRESH = "headrace.refresh"
COMPACT = "headrace.compact"
CHECKPOINT = "headrace.checkpoint"
VACUUM = "headrace.vacuum"
COMPACT_SEEN_LOG = "headrace.compact_seen_log"
FEED = "headrace.feed"  # Not a task, but its failures are kept as theirs are.
SURVEY = "headrace.survey"  # Beat does it itself, to find what maintenance is due.
GROUP_TASKS = (POLL, LOAD, DRAIN, CONSUME, RECONCILE, RESHARD)
MAINTENANCE_TASKS = (REFRESH, COMPACT, CHECKPOINT, VACUUM, COMPACT_SEEN_LOG)
URGENT_TASKS = (DRAIN, MOVE, RESHARD)  # A table's load makes way for these.

MAINTENANCE_QUEUE = "headrace.maintenance"
PUSH_QUEUE = "celery"  # Where a Celery app that knows nothing of Headrace sends its tasks.
BEAT = "beat"  # Stands for a queue in the survey's keys.
BALANCE = "headrace.balance"  # Beat does this itself too.
RESERVED_PREFIXES = (PUSH_QUEUE, "headrace.", "headrace:", "unacked", "_kombu")

TABLES = "headrace:tables"
UNOPENED = "headrace:unopened"
MISTAKES = "headrace:mistakes"
EMPTIED = "headrace:emptied"
ALIVE = "headrace:alive"
SOURCES = "headrace:sources"
CLOCK = "headrace:clock"
MIGRATION = "headrace:migration"
MIGRATION_LOCK = "headrace:migration:lock"


def group_queue(group: int) -> str:
    return f"headrace.group.{group}"


def queue_of(group: int | None) -> str:
    return MAINTENANCE_QUEUE if group is None else group_queue(group)


def lease_key(group: int) -> str:
    return f"headrace:lease:{group}"


def sink_lease_key(name: str) -> str:
    return f"headrace:sink:{name}"


def source_lease_key(name: str) -> str:
    return f"headrace:source-lease:{name}"


def source_status_key(name: str) -> str:
    return f"headrace:source:{name}"


def chunks_key(table: str) -> str:
    return f"headrace:chunks:{table}"


def agenda_key(task: str, holder: str) -> str:
    return f"headrace:agenda:{task}:{holder}"


def rounds_key(beat: str) -> str:
    return f"headrace:rounds:{beat}"


def registration_key(table: str) -> str:
    return f"headrace:table:{table}"


def routing_key(table: str) -> str:
    return f"headrace:routing:{table}"


def schema_key(table: str) -> str:
    return f"headrace:schema:{table}"


def status_key(table: str) -> str:
    return f"headrace:figures:{table}"


def fills_key(table: str) -> str:
    return f"headrace:fills:{table}"


def inbox_keys(table: str) -> tuple[str, str, str]:
    """The stream, the rows of its entries, and its accounts."""
    return (
        f"headrace:inbox:{table}",
        f"headrace:inbox-rows:{table}",
        f"headrace:inbox-notes:{table}",
    )


def receipt_key(push: str) -> str:
    return f"headrace:receipt:{push}"


def failures_key(table: str) -> str:
    return f"headrace:failures:{table}"


def unfinished_key(task: str, table: str) -> str:
    return f"headrace:unfinished:{task}:{table}"


def queued_key(task: str, queue: str, arguments: str) -> str:
    return f"headrace:queued:{task}:{queue}:{arguments}"


def reader_key(source: str) -> str:
    return f"headrace:reader:{source}"


def committer_key(table_id: str) -> str:
    return f"headrace:committer:{table_id}"


def handoffs_key(version: int, source: str, shards: str) -> str:
    return f"headrace:handoffs:{version}:{source}:{shards}"


def load_key(slot: int) -> str:
    return f"headrace:load:{slot}"


# Patterns of the keys by which work waits for some seconds. Their holders renew or never miss them.
WAITS = (
    *(UNOPENED, MISTAKES, ALIVE, SOURCES, MIGRATION_LOCK, "headrace:lease:*"),
    *(key("*") for key in (sink_lease_key, source_lease_key, reader_key, committer_key)),
    *(queued_key("*", "*", "*"), agenda_key("*", "*")),
)
