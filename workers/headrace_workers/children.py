"""The pool's child, in which a worker's tasks run."""

import logging
import os
import signal
import threading
import time
from contextlib import suppress
from typing import NoReturn

from billiard import active_children
from celery.worker import state

from headrace.cluster.core.transport.settings import CHILD_START_SECONDS_MAX

logger = logging.getLogger(__name__)


def kill_children() -> None:
    for child in active_children():
        with suppress(ProcessLookupError):
            os.kill(child.pid, signal.SIGKILL)


def replace_frozen_children() -> None:
    """Celery's time limits count only from when the child has taken a task."""
    threading.Thread(target=_watch, name="headrace-children", daemon=True).start()


def _watch() -> NoReturn:
    looks: dict[str, int] = {}  # By task, the seconds for which an idle child has not taken it.
    while True:
        time.sleep(1)
        looks = {
            task: looks.get(task, 0) + 1
            for task, request in state.requests.copy().items()
            if request in state.reserved_requests and not state.active_requests
        }
        if CHILD_START_SECONDS_MAX in looks.values():
            logger.warning("The worker's process takes no task, so it is replaced.")
            kill_children()
