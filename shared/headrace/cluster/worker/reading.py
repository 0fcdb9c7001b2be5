"""A mirror's reader as a part of the cluster. It reads while it holds its lease, or stands by."""

import logging
import shutil
import threading
import time
import uuid
from collections import deque
from contextlib import ExitStack, closing, suppress
from itertools import count
from typing import NoReturn

from redis import RedisError

from headrace.cluster.core import names
from headrace.cluster.core.leases import Lease, LiveProcess, redis_time
from headrace.cluster.core.sources import ReaderReport, send_report
from headrace.cluster.core.transport import settings
from headrace.cluster.core.transport.connection import connect
from headrace.cluster.core.transport.wakeups import Wakeups, publisher
from headrace.cluster.inbox.chunks import RedisChunkQueue
from headrace.cluster.worker.presence import present, take_seat
from headrace.sources.postgres.reader import Reader
from headrace.sources.postgres.settings import Mirror, TableName

_NOTES_MAX = 200
_REPORT_SECONDS = 0.2
_STANDBY_SECONDS = 0.05
_RENEWALS_MISSED = 3  # If Redis has lost the lease, its holder gets this long to take it again.

logger = logging.getLogger(__name__)


class ReaderPart:
    """A mirror's reader, or its standby. The lease only saves work: a slot has one reader."""

    def __init__(self, url: str, mirror: Mirror, seat: str) -> None:
        self._mirror, self._seat = mirror, seat
        self._redis, self._binary_redis = connect(url), connect(url, as_text=False)
        self._wakeups = Wakeups(publisher(url), self._redis)
        holder, key = f"{seat} {uuid.uuid4().hex}", names.source_lease_key(mirror.name)
        self._lease = Lease(self._redis, key, holder, settings.lease_seconds())
        self._is_held, self._patience = False, 0
        self._reader: Reader | None = None
        self._read_at = time.monotonic()
        self._notes: deque[tuple[int, str]] = deque(maxlen=_NOTES_MAX)
        self._numbers = count()

    def run(self) -> NoReturn:
        threading.Thread(target=self._keep_reporting, name="headrace-report", daemon=True).start()
        try:
            with present(self._redis, LiveProcess.here("reader"), self._renew):
                while True:
                    self._read() if self._is_held else time.sleep(_STANDBY_SECONDS)
        finally:
            with suppress(RedisError):
                self._lease.release()

    def _read(self) -> None:
        cache_dir = settings.reader_dir(settings.state_dir(), self._mirror.name) / "copies"
        shutil.rmtree(cache_dir, ignore_errors=True)  # A reader that was killed leaves its own.
        told = None
        with closing(Reader(self._mirror, self._queue_of, cache_dir, self._note)) as self._reader:
            while self._is_held:
                self._reader.step()
                if (trouble := self._reader.status.trouble) is None:
                    self._read_at = time.monotonic()
                elif trouble.message != told:
                    logger.warning(trouble.message)
                told = trouble and trouble.message
        self._reader = None
        logger.warning("Another reader has taken %s over.", self._mirror.name)

    def _renew(self) -> None:
        if self._patience and self._redis.get(self._lease.key) is None:
            self._patience -= 1
            return
        self._is_held = self._lease.hold(replacing=self._seat)
        self._patience = 0 if self._is_held else _RENEWALS_MISSED

    def _queue_of(self, name: TableName) -> RedisChunkQueue:
        return RedisChunkQueue(self._binary_redis, self._wakeups, self._mirror.served_name(name))

    def _note(self, message: str) -> None:
        logger.info(message)
        self._notes.append((next(self._numbers), message))

    def _keep_reporting(self) -> NoReturn:
        """It has a thread, because the reader itself may be waiting for the server."""
        while True:
            with suppress(RedisError):
                if (reader := self._reader) and self._is_held:
                    report = ReaderReport(
                        holder=self._lease.holder,
                        at=redis_time(self._redis) - (time.monotonic() - self._read_at),
                        status=reader.status,
                        notes=list(self._notes),
                    )
                    send_report(self._redis, self._mirror.name, report)
            time.sleep(_REPORT_SECONDS)


def run_reader(url: str, mirror: Mirror) -> NoReturn:
    with ExitStack() as stack:
        seat = take_seat(stack, settings.reader_dir(settings.state_dir(), mirror.name))
        ReaderPart(url, mirror, seat).run()
