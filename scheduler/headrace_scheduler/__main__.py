"""Run beat: `python -m headrace_scheduler`."""

from celery import Celery

from headrace.cluster import settings
from headrace_scheduler.schedule import SCHEDULE, TableScheduler


def main() -> None:
    app = Celery("headrace")
    app.conf.update(settings.celery_settings(settings.redis_url()), beat_schedule=SCHEDULE)
    app.Beat(scheduler_cls=TableScheduler, max_interval=1, loglevel="WARNING", quiet=True).run()


if __name__ == "__main__":
    main()
