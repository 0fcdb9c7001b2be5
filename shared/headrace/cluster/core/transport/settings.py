"""How a worker or beat finds Redis, and the Celery settings that they share."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.cluster.core.transport.redis_url import for_kombu
from headrace.errors import InvalidUsage

# The URL may hold a password, so it travels in the environment, never on a command line.
REDIS_VARIABLE = "HEADRACE_REDIS_URL"
STATE_DIR_VARIABLE = "HEADRACE_STATE_DIR"
LEASE_SECONDS_VARIABLE = "HEADRACE_LEASE_SECONDS"
FLOWER_PASSWORD_VARIABLE = "HEADRACE_FLOWER_PASSWORD"
FLOWER_ADDRESS_VARIABLE = "HEADRACE_FLOWER_ADDRESS"
SINK_VARIABLE = "HEADRACE_SINK"
MIRROR_VARIABLE = "HEADRACE_MIRROR"
# How a worker's parent process tells its child what it is.
PART_VARIABLE = "HEADRACE_PART"
HELD_VARIABLE = "HEADRACE_HELD_GROUP"
NODE_VARIABLE = "HEADRACE_NODE"
# Tells beat that maintenance starts on demand, and that its surveys can wait until then.
ON_DEMAND_VARIABLE = "HEADRACE_MAINTENANCE_ON_DEMAND"
# Tells beat to rebalance by itself, and the interval in seconds.
REBALANCE_VARIABLE = "HEADRACE_REBALANCE_SECONDS"
FLOWER_USER = "headrace"
GROUPS_MAX = 256
DEFAULT_STATE_DIR = ".headrace"
URL_FILE = "redis/url"  # In the state folder: where the embedded Redis is.

# A task pauses after this long and queues its rest, well before Celery's limits.
STEP_SECONDS = 15
TASK_SECONDS_MAX = 60
CHILD_START_SECONDS_MAX = 30
# Requests to an object store are paid for, so whatever only looks for work rests this long.
REMOTE_REST_SECONDS = 2


def round_seconds(tables: int) -> float:
    """Return the rest between two looks at all the tables, so that many cost no more than few."""
    return min(5, tables // 50 / 2)


def redis_url() -> str:
    if not (url := os.environ.get(REDIS_VARIABLE)):
        raise InvalidUsage(f"Set {REDIS_VARIABLE} to the cluster's Redis.")
    return url


def state_dir() -> Path:
    return Path(os.environ.get(STATE_DIR_VARIABLE, DEFAULT_STATE_DIR)).absolute()


def group_cache_dir(state_dir: Path, group: int) -> Path:
    return state_dir / f"group{group}"


def reader_dir(state_dir: Path, source: str) -> Path:
    return state_dir / "readers" / source


def group_cache_dirs(state_dir: Path) -> list[Path]:
    return sorted(state_dir.glob("group[0-9]*"))


def embedded_url(state_dir: Path) -> str | None:
    with suppress(OSError):
        return (state_dir / URL_FILE).read_text(errors="replace").strip()
    return None


def lease_seconds() -> float:
    given = os.environ.get(LEASE_SECONDS_VARIABLE, "10")
    if not given.isdecimal() or int(given) == 0:
        raise InvalidUsage(f"{LEASE_SECONDS_VARIABLE} must be a whole number above 0.")
    return float(given)


def celery_settings(url: str) -> dict[str, Any]:
    # Celery prefers its own variables to any setting, and they may belong to another application.
    for variable in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[variable]
    url, options = for_kombu(url)
    return {
        "broker_url": url,
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "broker_transport_options": {
            **options,
            "visibility_timeout": 90,
            # These three say how soon a worker leaves a master that hangs.
            "socket_timeout": 10,
            "socket_connect_timeout": 5,
            "health_check_interval": 8,
            # Without these three, a killed worker's task waits far past the visibility timeout.
            "unacked_restore_interval": 2,
            "unacked_restore_throttle": 1,
            "unacked_mutex_expire": 10,
        },
        "accept_content": ["json"],
        "task_ignore_result": True,
        "result_backend": url,  # Only for the push tasks.
        "result_backend_transport_options": options,
        "result_expires": 600,
        "task_acks_late": True,
        "task_reject_on_worker_lost": True,
        "task_retry_on_worker_lost": True,  # Bounds a task that always kills its process.
        "task_annotations": {"*": {"default_retry_delay": 1}},
        "task_soft_time_limit": 45,
        "task_time_limit": TASK_SECONDS_MAX,
        "worker_prefetch_multiplier": 1,
        "worker_pool_start_method": "spawn",  # Polars hangs in a forked child.
        "worker_proc_alive_timeout": CHILD_START_SECONDS_MAX,
        "worker_cancel_long_running_tasks_on_connection_loss": False,  # True loses the task.
        "worker_send_task_events": True,
    }
