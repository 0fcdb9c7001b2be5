"""The logs of workers, beat and Flower: a JSON object a line, and only for what is unusual."""

import datetime as dt
import json
import logging
import re
from typing import Any

from celery.signals import setup_logging

_PASSWORD = re.compile(r"(\w://[^:/@\s]*:)[^@\s]*@")


class _JsonFormatter(logging.Formatter):
    """Formats a log record as one line of JSON that names the part."""

    def __init__(self, part: str) -> None:
        super().__init__()
        self._part = part

    def format(self, record: logging.LogRecord) -> str:
        time = dt.datetime.fromtimestamp(record.created, dt.UTC)
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "part": self._part,
            "message": record.getMessage().strip(),
            **{name: getattr(record, name) for name in ("table", "task") if hasattr(record, name)},
        }
        if record.exc_info and record.levelno >= logging.ERROR:
            line["traceback"] = self.formatException(record.exc_info)
        return without_passwords(json.dumps(line, default=str))


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1**@", text)


def log_as(part: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(part))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for ours in ("headrace", "headrace_workers", "headrace_scheduler"):
        logging.getLogger(ours).setLevel(logging.INFO)
    setup_logging.connect(_leave_logging_alone)


def _leave_logging_alone(**signal: Any) -> None:
    """Celery sets up its own logging unless this signal has a receiver."""
