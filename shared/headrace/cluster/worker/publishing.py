"""Publishing a subscription to a kombu exchange."""

import logging
import time
import uuid
from contextlib import ExitStack, suppress
from typing import NoReturn

from kombu import Connection, Exchange, Producer, Queue
from kombu.exceptions import KombuError
from redis import RedisError
from redis.exceptions import NoPermissionError

from headrace.cluster.core import names
from headrace.cluster.core.leases import Lease, LiveProcess
from headrace.cluster.core.logs import without_passwords
from headrace.cluster.core.registry import Registry
from headrace.cluster.core.sinks import Sink
from headrace.cluster.core.transport import settings
from headrace.cluster.core.transport.connection import connect
from headrace.cluster.core.transport.redis_url import for_kombu
from headrace.cluster.worker.presence import present, take_seat
from headrace.errors import HeadraceError, ServiceError
from headrace.feed.lines import messages
from headrace.feed.subscription import Subscription, open_broker
from headrace.storage.storage import Storage
from headrace.table.core.view import TableView

_RETRY_SECONDS = 1
_FULL_SECONDS = 0.05

logger = logging.getLogger(__name__)


class Publisher:
    """Sends one subscription's events to its exchange, while it holds that sink's lease."""

    def __init__(self, url: str, sink: Sink, seat: str) -> None:
        self._sink, self._url, self._seat = sink, url, seat
        self._redis = connect(url)
        holder = f"{seat} {uuid.uuid4().hex}"
        self._lease = Lease(
            self._redis, names.sink_lease_key(sink.name), holder, settings.lease_seconds()
        )
        self._failure: str | None = None

    def run(self) -> NoReturn:
        """Whatever goes wrong, it starts again from the stored positions."""
        try:
            with present(self._redis, LiveProcess.here("feed"), self._renew):
                while True:
                    self._try_publishing()
                    time.sleep(_RETRY_SECONDS)
        finally:
            with suppress(RedisError):
                self._lease.release()

    def _renew(self) -> None:
        self._lease.hold(replacing=self._seat)

    def _try_publishing(self) -> None:
        url, options = for_kombu(self._sink.broker or self._url)
        options |= {"confirm_publish": True, "socket_timeout": 30, "max_retries": 0}
        with Connection(url, transport_options=options) as connection:
            errors: tuple[type[Exception], ...] = HeadraceError, RedisError, KombuError, OSError
            errors += connection.connection_errors + connection.channel_errors
            try:
                if self._lease.hold(replacing=self._seat):
                    self._publish(connection)
            except NoPermissionError:
                self._report(
                    f"Subscription {self._sink.name}: The Redis user lacks a right; give it "
                    f"~{self._sink.queue}* and those that docs/guides/redis.md lists."
                )
            except errors as error:
                self._report(without_passwords(f"Subscription {self._sink.name}: {error}"))

    def _publish(self, connection: Connection) -> None:
        sink, channel = self._sink, connection.default_channel
        queue = Queue(sink.queue, Exchange(sink.exchange, "direct"), sink.name, channel=channel)
        queue.declare()
        views = {name: TableView.open(Storage(at)) for name, at in sink.tables.items()}
        broker = open_broker(views, name=sink.name, follow=True, **sink.keywords)
        # A crash repeats two seconds more, and each batch is quicker.
        broker.stores_each_ack = False
        producer = Producer(channel, queue.exchange, sink.name, auto_declare=False)
        with Subscription(broker) as batches:
            for batch in batches:
                for message in messages(batch, sink.format):
                    self._wait_for_room(queue)
                    # An AMQP broker would otherwise confirm a message that reaches no queue.
                    producer.publish(
                        message,
                        content_type="application/json",
                        content_encoding="utf-8",
                        mandatory=True,
                    )
                batch.ack()
                self._report(None)

    def _wait_for_room(self, queue: Queue) -> None:
        """A slow consumer must hold back this subscription, and not fill the broker."""
        while queue.queue_declare(passive=False).message_count >= self._sink.max_queued:
            self._report(None)
            time.sleep(_FULL_SECONDS)
        if not self._lease.hold():
            raise ServiceError("Another process has taken it over.")
        # The queue may have been deleted, or Redis wiped. For Redis, kombu would bind only once.
        if bindings := getattr(queue.channel, "state", None):
            bindings.binding_delete(queue.name, queue.exchange.name, queue.routing_key)
        queue.queue_bind()

    def _report(self, failure: str | None) -> None:
        if failure is not None and failure != self._failure:
            logger.warning(failure)
        registry, table = Registry(self._redis), next(iter(self._sink.tables))
        with suppress(RedisError):
            if failure is not None:
                registry.note_failure(
                    table, names.FEED, self._sink.name, failure, is_transient=True
                )
            elif self._failure != "":
                registry.note_success(table, names.FEED, self._sink.name)
        self._failure = failure or ""


def run_sink(url: str, sink: Sink) -> NoReturn:
    with ExitStack() as stack:
        Publisher(url, sink, take_seat(stack, settings.state_dir() / "feeds" / sink.name)).run()
