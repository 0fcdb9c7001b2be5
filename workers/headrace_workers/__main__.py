"""Run a part: `python -m headrace_workers ROLE`. That is a group's number,
standby, maintenance, flower, feed or reader."""

import json
import logging
import os
import signal
import socket
import sys
import warnings
from contextlib import suppress
from typing import Any

from celery.worker.control import inspect_command

from headrace.cluster.core import names
from headrace.cluster.core.leases import LiveProcess
from headrace.cluster.core.logs import log_as
from headrace.cluster.core.sinks import Sink
from headrace.cluster.core.transport import settings
from headrace.cluster.core.transport.connection import connect
from headrace.cluster.core.transport.settings import HELD_VARIABLE, NODE_VARIABLE, PART_VARIABLE
from headrace.cluster.worker.presence import holding_a_group, present
from headrace.own_process import tune_process
from headrace_workers.app import app
from headrace_workers.children import kill_children, replace_frozen_children

_MAINTENANCE_NICENESS = 5
_READ_SECONDS = 0.25  # A worker that is stopping waits for its blocking read of the queues to end.


def main(role: str) -> None:
    tune_process()
    redis = connect(settings.redis_url())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Until Celery has its own handler.
    log_as(f"group{role}" if role.isdigit() else role)
    if role == "flower":
        from headrace_workers.flower import run_flower

        with present(redis, LiveProcess.here(role)):
            run_flower(app)
    elif role == "feed":
        from headrace.cluster.worker.publishing import run_sink

        run_sink(settings.redis_url(), Sink(**json.loads(os.environ[settings.SINK_VARIABLE])))
    elif role == "reader":
        _run_reader()
    elif role == "maintenance":
        _yield_to_writers()
        with present(redis, LiveProcess.here(role)):
            _run_worker(role, [names.MAINTENANCE_QUEUE])
    else:
        wanted = None if role == "standby" else int(role)
        with holding_a_group(redis, settings.state_dir(), wanted, _leave_at_once) as held:
            os.environ[HELD_VARIABLE] = json.dumps([held.group, held.lease.holder, held.has_ousted])
            _run_worker(f"group{held.group}", [names.group_queue(held.group), names.PUSH_QUEUE])


def _run_reader() -> None:
    from headrace.cluster.worker.reading import run_reader
    from headrace.sources.postgres.settings import Mirror

    with suppress(SystemExit):
        run_reader(settings.redis_url(), Mirror.from_json(os.environ[settings.MIRROR_VARIABLE]))
    os._exit(0)  # A copy is safe to cut off, and may be waiting for the server.


def _yield_to_writers() -> None:
    os.nice(_MAINTENANCE_NICENESS)
    # Linux may share the cores out by session first, and then only the session's niceness counts.
    if os.getsid(0) == os.getpid():
        with suppress(OSError), open("/proc/self/autogroup", "w") as session:
            session.write(str(_MAINTENANCE_NICENESS))


def _run_worker(name: str, queues: list[str]) -> None:
    os.environ[PART_VARIABLE] = name
    os.environ[NODE_VARIABLE] = node = f"{name}-{os.getpid()}@{socket.gethostname()}"
    log_as(name)
    # Celery prints notices of its own, and a warning to root that is about pickle, which is off.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    warnings.filterwarnings("ignore", "You're running the worker with superuser")
    app.conf.include = ["headrace_workers.app"]
    app.conf.broker_transport_options["polling_interval"] = _READ_SECONDS
    # Celery's command line would import every installed plugin, and Flower is one.
    worker = app.Worker(
        queues=queues,
        hostname=node,
        pool="prefork",  # The only pool that enforces time limits.
        concurrency=1,  # Each child of a group would build a key index of its own.
        without_mingle=True,
        without_gossip=True,
        quiet=True,
        loglevel=logging.WARNING,
    )
    # Celery says this at each outage, of a setting that is chosen on purpose. Making the worker has
    # put its own filters first.
    warnings.filterwarnings("ignore", r"\s*In Celery 5.1 we introduced")
    replace_frozen_children()
    worker.start()
    sys.exit(worker.exitcode)


@inspect_command()  # type: ignore[untyped-decorator]
def stats(state: Any, **keywords: Any) -> dict[str, Any]:
    """Replaces Celery's own answer to Flower, which has the passwords of a Sentinel URL."""
    found: dict[str, Any] = state.consumer.controller.stats()
    found["broker"] |= {"alternates": [], "transport_options": {}}
    return found


def _leave_at_once() -> None:
    """The supervisor starts this part again, and it then stands by."""
    kill_children()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
