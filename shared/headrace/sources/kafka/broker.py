"""Talking to Kafka: what a topic has, and its messages between some offsets."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec

from headrace.errors import InvalidUsage, ServiceError
from headrace.sources.kafka.messages import Messages, Offsets
from headrace.sources.kafka.settings import FIXED, Topic, is_secret

PIECE_BYTES = 16 << 20
_PIECE_MESSAGES = 200_000
_TIME_MS_MAX = 253_402_300_799_999  # The end of the year 9999.
_CONSUMED_MAX = 2000  # At once. Each may be as large as the broker allows.
ANSWER_SECONDS = 5.0
_SILENCE_SECONDS, _SILENCE_SECONDS_MAX = 10, 40
_DOWN_SECONDS = 3  # For so long, the other tables of a broker that is down do not wait for it.
_COMMON = {"client.id": "headrace", "log_level": 0, "enable.metrics.push": False}
_COMMON |= {"reconnect.backoff.max.ms": 1000, "socket.keepalive.enable": True}
# librdkafka wants a group even for partitions that are assigned. Nothing is committed to it.
_CONSUMING = {"group.id": "headrace", "check.crcs": True, "fetch.wait.max.ms": 100}
_CONSUMING |= {"queued.max.messages.kbytes": 16_384, "fetch.queue.backoff.ms": 5}
_CONSUMING |= {"fetch.max.bytes": PIECE_BYTES}
_PASSING = {KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError._TRANSPORT}


class TopicIdentity(NamedTuple):
    """What tells a topic from any other of its name. Each is a hash."""

    cluster: int
    topic: int


class TopicState(NamedTuple):
    """A topic at one moment. It ends before any transaction that is still open."""

    identity: TopicIdentity
    starts: Offsets
    ends: Offsets


class _Client:
    """What is common to an admin client and a consumer: its settings, and its errors in words."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        self._settings, self._last_error = settings, ""

    def make(self, kind: Any, defaults: Mapping[str, object], fixed: Mapping[str, str]) -> Any:
        try:
            return kind({**_COMMON, **defaults, **self._settings, **fixed, "error_cb": self._note})
        except (KafkaException, ValueError, TypeError) as error:
            cause = error.args[0].str() if isinstance(error, KafkaException) else str(error)
            raise InvalidUsage(f"Kafka's settings are wrong: {self._hidden(cause)}.") from None

    def failure(self, cause: str) -> ServiceError:
        """What the connection last met says more than a timeout does."""
        brokers, said = self._settings["bootstrap.servers"], self._last_error or cause
        fix = " Check its address, and security.protocol." * (not self._last_error)
        return ServiceError(f"Cannot use Kafka at {brokers}: {self._hidden(said)}.{fix}")

    def forget_errors(self) -> None:
        self._last_error = ""

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = error.str().partition(" (after ")[0]

    def _hidden(self, text: str) -> str:
        for name, value in self._settings.items():
            text = text.replace(value, "***") if value and is_secret(name) else text
        return text.rstrip(".")


class Broker:
    """A Kafka cluster, for questions about its topics. Threads may share it."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        self._client = _Client(settings)
        self._admin = self._client.make(AdminClient, {}, {"allow.auto.create.topics": "false"})
        self._down: tuple[float, str] = 0.0, ""

    def identity(self, topic: Topic) -> TopicIdentity:
        return self._described(topic)[0]

    def state(self, topic: Topic) -> TopicState:
        identity, count = self._described(topic)
        starts, ends = (
            self._offsets(topic, count, spec)
            for spec in (OffsetSpec.earliest(), OffsetSpec.latest())
        )
        return TopicState(identity, starts, ends)

    def offsets_at(self, topic: Topic, state: TopicState, time_ms: int) -> Offsets:
        """Return those of the first messages from a time on."""
        found = self._offsets(topic, len(state.ends), OffsetSpec.for_timestamp(max(time_ms, 0)))
        return tuple(
            end if at < 0 else min(at, end) for at, end in zip(found, state.ends, strict=True)
        )

    def tombstone_seconds(self, topic: Topic) -> float | None:
        """Return how long a compacted topic keeps its tombstones, if we may know."""
        resource = ConfigResource(ConfigResource.Type.TOPIC, topic.name)
        try:
            (found,) = self._answers(topic, self._admin.describe_configs, [resource])
        except InvalidUsage:
            return None
        is_compacted = "compact" in getattr(found.get("cleanup.policy"), "value", "")
        return int(found["delete.retention.ms"].value) / 1000 if is_compacted else None

    def _described(self, topic: Topic) -> tuple[TopicIdentity, int]:
        with self._asking(topic):  # It also has the client learn of new partitions and leaders.
            cluster = self._admin.list_topics(topic.name, ANSWER_SECONDS)
        (found,) = self._answers(topic, self._admin.describe_topics, TopicCollection([topic.name]))
        return TopicIdentity(_hash(cluster.cluster_id), _hash(found.topic_id)), len(
            found.partitions
        )

    def _offsets(self, topic: Topic, count: int, spec: OffsetSpec) -> Offsets:
        asked = {TopicPartition(topic.name, number): spec for number in range(count)}
        level = IsolationLevel.READ_COMMITTED
        found = self._answers(topic, self._admin.list_offsets, asked, isolation_level=level)
        return tuple(each.offset for each in found)

    def _answers(
        self, topic: Topic, ask: Callable[..., Any], *about: Any, **more: Any
    ) -> list[Any]:
        with self._asking(topic):
            asked = ask(*about, request_timeout=ANSWER_SECONDS, **more)
            return [future.result(2 * ANSWER_SECONDS) for future in asked.values()]

    @contextmanager
    def _asking(self, topic: Topic) -> Iterator[None]:
        if time.monotonic() < self._down[0]:
            raise ServiceError(self._down[1])
        try:
            yield
        except (KafkaException, TimeoutError) as error:
            self._admin.poll(0)  # It calls back with the connections' errors.
            raise self._refusal(topic, error) from None
        self._admin.poll(0)
        self._client.forget_errors()

    def _refusal(self, topic: Topic, error: Exception) -> Exception:
        said = (
            error.args[0]
            if isinstance(error, KafkaException)
            else KafkaError(KafkaError._TIMED_OUT)
        )
        if said.code() in (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC):
            return ServiceError(
                f"There is no topic {topic.origin}; create it, or correct its name."
            )
        if said.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            return InvalidUsage(
                f"Kafka refuses {topic.origin}; let this user read and describe it."
            )
        failure = self._client.failure(said.str())
        if said.code() in (KafkaError._TIMED_OUT, KafkaError._TRANSPORT):
            self._down = time.monotonic() + _DOWN_SECONDS, str(failure)
        return failure


def broker_of(topic: Topic) -> Broker:
    return _shared_broker(tuple(topic.client_settings().items()))


@cache
def _shared_broker(settings: tuple[tuple[str, str], ...]) -> Broker:
    return Broker(dict(settings))


class TopicFetcher:
    """A consumer of one topic. It goes on fetching between two reads that follow each other."""

    def __init__(self, topic: Topic) -> None:
        self._topic, self._client = topic, _Client(topic.client_settings())
        self._consumer: Any = None
        self._patience = _SILENCE_SECONDS
        self._known: tuple[TopicIdentity, int] | None = (
            None  # The topic, with its number of partitions.
        )
        self._next: tuple[TopicIdentity, Offsets] | None = (
            None  # What it would give next, if known.
        )

    def close(self) -> None:
        consumer, self._consumer, self._next = self._consumer, None, None
        if consumer is not None:
            consumer.close()

    def fetch(
        self, identity: TopicIdentity, start: Offsets, goal: Offsets, *, is_exact: bool
    ) -> Iterator[tuple[Messages, Offsets]]:
        """Yield pieces, each with the offsets after it, as far as the goal or a little further."""
        if self._next != (identity, start):
            self._assign(identity, start)
        at, limits = np.array(start), np.array(goal if is_exact else [2**63 - 1] * len(start))
        parts, moved_at, self._next = list[Messages](), time.monotonic(), None
        while (at < goal).any():
            before = at.copy()
            parts.append(self._consume(at, limits))
            if ((at > before) & (before < goal)).any():
                moved_at = time.monotonic()
            elif time.monotonic() > moved_at + self._patience:
                # Passing over a long transaction that was aborted gives no sign of life.
                self._patience = min(2 * self._patience, _SILENCE_SECONDS_MAX)
                failure = self._client.failure("It sends no messages")
                self.close()
                raise failure
            is_behind = (at < goal).any()
            is_full = (
                sum(p.size for p in parts) >= PIECE_BYTES or sum(map(len, parts)) >= _PIECE_MESSAGES
            )
            if is_full or not is_behind:
                end = tuple(at.tolist())
                self._next = None if is_exact else (identity, end)
                piece, parts = Messages.joined(parts), []
                yield piece, end
                moved_at = time.monotonic()
                self._next = None if is_behind else self._next

    def _assign(self, identity: TopicIdentity, offsets: Offsets) -> None:
        if self._consumer is None or self._known != (identity, len(offsets)):
            self.close()  # What it knows of the topic would last for minutes.
            self._consumer = self._client.make(Consumer, _CONSUMING, FIXED)
            self._known = identity, len(offsets)
        self._client.forget_errors()
        name = self._topic.name
        self._consumer.assign([TopicPartition(name, *each) for each in enumerate(offsets)])

    def _consume(self, at: Any, limits: Any) -> Messages:
        """Return the next messages that are within the limits, and move the offsets past them."""
        found: Sequence[Message] = self._consumer.consume(_CONSUMED_MAX, 0.02)
        if any(errors := list(map(Message.error, found))):
            for event in (event for event, error in zip(found, errors, strict=True) if error):
                self._take_event(event, at)
            found = [message for message, error in zip(found, errors, strict=True) if not error]
        times = np.array([at_ms for _, at_ms in map(Message.timestamp, found)], np.int64)
        messages = Messages(
            pa.array(list(map(Message.value, found)), pa.large_binary()),
            pa.array(list(map(Message.key, found)), pa.large_binary()),
            np.fromiter(map(Message.partition, found), np.int64, len(found)),
            np.fromiter(map(Message.offset, found), np.int64, len(found)),
            np.where(times > _TIME_MS_MAX, -1, times),
        )
        np.minimum(messages.after(tuple(at)), limits, out=at)
        is_within = messages.offsets < limits[messages.partitions]
        return messages if is_within.all() else messages.take(np.flatnonzero(is_within))

    def _take_event(self, event: Any, at: Any) -> None:
        """Transactions leave gaps in the offsets, so only this says where a partition ends."""
        if (error := event.error()).code() == KafkaError._PARTITION_EOF:
            at[event.partition()] = max(at[event.partition()], event.offset())
        elif error.code() not in _PASSING:
            self.close()
            raise ServiceError(f"Kafka could not send {self._topic.origin}: {error.str()}.")


def _hash(name: object) -> int:
    return int.from_bytes(hashlib.sha256(str(name).encode()).digest()[:6])
