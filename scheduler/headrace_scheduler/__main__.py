"""Run beat: `python -m headrace_scheduler`."""

from celery import Celery

from headrace.cluster.core.leases import LiveProcess
from headrace.cluster.core.logs import log_as
from headrace.cluster.core.transport import settings
from headrace.cluster.core.transport.connection import connect
from headrace.cluster.worker.presence import present
from headrace.own_process import tune_process
from headrace_scheduler.schedule import SCHEDULE, TableScheduler


def main() -> None:
    tune_process()
    app = Celery("headrace")
    app.conf.update(settings.celery_settings(settings.redis_url()), beat_schedule=SCHEDULE)
    log_as("beat")
    with present(connect(settings.redis_url()), LiveProcess.here("beat")):
        app.Beat(scheduler_cls=TableScheduler, max_interval=1, quiet=True).run()


if __name__ == "__main__":
    main()
