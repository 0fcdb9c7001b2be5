"""`auto_rebalance`: beat starts a migration when the groups' loads have stayed uneven."""

import logging
import time
from contextlib import suppress

from redis import Redis

from headrace.cluster.core.transport.wakeups import Wakeups
from headrace.cluster.rebalance.balancing import plan_automatically
from headrace.cluster.rebalance.migration import Migrations
from headrace.errors import MigrationRefused

_LOOKS_AN_INTERVAL = 4

logger = logging.getLogger(__name__)


class Balancer:
    """Beat's look at the load. It takes an operator's lock, so a second beat is harmless."""

    def __init__(self, redis: Redis, wakeups: Wakeups, interval: float) -> None:
        self._redis, self._migrations, self._interval = redis, Migrations(redis, wakeups), interval
        self._look_at = 0.0

    def run(self) -> None:
        if time.monotonic() < self._look_at:
            return
        self._look_at = time.monotonic() + self._interval / _LOOKS_AN_INTERVAL
        with suppress(MigrationRefused):
            if plan := plan_automatically(self._redis, self._interval):
                self._migrations.start(plan)
                logger.info("Evening out the load: %s.", "; ".join(map(str, plan.moves)))
