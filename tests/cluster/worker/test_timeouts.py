"""The maintenance worker's child, which may be stuck once a task has run out of time."""

import os
import subprocess
import sys

import pytest

from headrace import Table
from headrace.cluster.core.registry import Registration, Registry
from headrace.cluster.core.transport.settings import PART_VARIABLE, REDIS_VARIABLE

CHILD = """
from celery.exceptions import SoftTimeLimitExceeded
from headrace.cluster.worker.jobs import BEFORE_JOB
from headrace_workers.app import vacuum

def fail(task, table):
    raise {error}

BEFORE_JOB.enable(fail)
vacuum.apply(["t"])
print("It goes on.")
"""


@pytest.mark.parametrize(
    ("error", "ending"),
    [("SoftTimeLimitExceeded", (1, "")), ("ValueError", (0, "It goes on.\n"))],
)
def test_only_a_timeout_ends_the_child_and_it_is_reported_first(redis_server, path, error, ending):
    Table.create(path, key="id")
    registry = Registry(redis_server.client)
    registry.register(
        Registration(name="t", location=str(path), table_id="1", landing={}, format="auto")
    )

    child = subprocess.run(
        [sys.executable, "-c", CHILD.format(error=error)],
        env=os.environ | {PART_VARIABLE: "maintenance", REDIS_VARIABLE: redis_server.url},
        cwd=path.parent,
        capture_output=True,
        text=True,
        check=False,
    )

    assert (child.returncode, child.stdout) == ending, child.stderr
    assert len(registry.failures("t")) == 1
