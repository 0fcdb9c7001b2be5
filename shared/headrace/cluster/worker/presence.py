"""A thread that keeps saying a part is alive, and how a worker comes to hold a group."""

import fcntl
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from redis import Redis, RedisError

from headrace.cluster.core import names
from headrace.cluster.core.agenda import Agenda
from headrace.cluster.core.leases import Lease, LiveProcess, announce, withdraw
from headrace.cluster.core.transport import settings
from headrace.cluster.rebalance.migration import cluster_routing

logger = logging.getLogger(__name__)


@contextmanager
def present(
    redis: Redis, part: LiveProcess, also: Callable[[], None] = lambda: None
) -> Iterator[None]:
    has_left = threading.Event()

    def keep_announcing() -> None:
        while not has_left.is_set():
            with suppress(RedisError):
                also()
                announce(redis, part, settings.lease_seconds())
            has_left.wait(_renewal_seconds())

    thread = threading.Thread(target=keep_announcing, name="headrace-presence", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_left.set()
        thread.join(_renewal_seconds())
        with suppress(RedisError):
            withdraw(redis, part)


@dataclass(frozen=True)
class Held:
    """The group that a worker serves, with the lease by which it holds it."""

    group: int
    lease: Lease
    has_ousted: bool  # The last holder did not give it up, and may only be frozen.


@contextmanager
def holding_a_group(
    redis: Redis, state_dir: Path, wanted: int | None, on_loss: Callable[[], None]
) -> Iterator[Held]:
    """Stand by until the wanted group, or any that has shards, is without a worker."""
    with ExitStack() as stack:
        seat = (
            uuid.uuid4().hex
            if wanted is None
            else take_seat(stack, settings.group_cache_dir(state_dir, wanted))
        )
        with present(redis, LiveProcess.here("standby", wanted)):
            held = _stand_by(redis, wanted, seat)

        def renew() -> None:
            if not held.lease.hold():
                logger.warning("Another worker has taken group %d over.", held.group)
                on_loss()

        logger.info("%s group %d.", "Taking over" if held.has_ousted else "Serving", held.group)
        try:
            with present(redis, LiveProcess.here("group", held.group), renew):
                yield held
        finally:
            with suppress(RedisError):
                held.lease.release()
                for task in (names.POLL, names.RECONCILE):
                    Agenda(redis, task, held.lease.holder).make_all_due()


def take_seat(stack: ExitStack, folder: Path) -> str:
    """Return a name that only one living process has, so that a restart need not stand by."""
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        file = stack.enter_context((folder / "seat").open("a+"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not file.tell():
            file.write(uuid.uuid4().hex)
        file.seek(0)
        return file.read()
    return uuid.uuid4().hex


def _stand_by(redis: Redis, wanted: int | None, seat: str) -> Held:
    holder, started = f"{seat} {uuid.uuid4().hex}", time.monotonic()
    held_at: dict[int, float] = {}  # When another worker was last seen to hold each group.
    while True:
        with suppress(RedisError):
            routed = {group for *_, group in cluster_routing(redis)} if wanted is None else {wanted}
            for group in sorted(routed):
                lease = Lease(redis, names.lease_key(group), holder, settings.lease_seconds())
                found = cast(str | None, redis.get(lease.key))
                # If Redis has lost the lease, or all is just starting, its own worker is near.
                since = held_at.get(group, started if wanted is None else None)
                if found is None and since and time.monotonic() < since + 3 * _renewal_seconds():
                    continue
                if lease.hold(replacing=seat):
                    return Held(group, lease, has_ousted=found is None and since is not None)
                held_at[group] = time.monotonic()
        time.sleep(_renewal_seconds() / 4)


def _renewal_seconds() -> float:
    return min(1.0, settings.lease_seconds() / 5)
