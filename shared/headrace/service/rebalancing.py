"""Steering a migration from outside the cluster, for an operator who names only a group count."""

import time
from collections.abc import Iterator

from headrace.cluster.core.leases import lease_holders
from headrace.cluster.core.transport.connection import connect, reporting_outages
from headrace.cluster.core.transport.wakeups import Wakeups, publisher
from headrace.cluster.rebalance.balancing import plan_for_groups, plan_to_empty
from headrace.cluster.rebalance.migration import (
    Migration,
    MigrationProgress,
    Migrations,
    cluster_routing,
)
from headrace.cluster.rebalance.planning import Plan

_START_SECONDS = 5


class Rebalancer:
    """A handle on the one migration of the cluster whose Redis is at `url`."""

    def __init__(self, url: str) -> None:
        self._redis = connect(url)
        self._migrations = Migrations(self._redis, Wakeups(publisher(url), self._redis))

    @reporting_outages()
    def plan(self, groups: int, strategy: str) -> tuple[Plan, int]:
        """Return the plan that spreads the shards over `groups`, and how many shards there are."""
        routing = cluster_routing(self._redis)
        current = max((group for *_, group in routing), default=0) + 1
        return plan_for_groups(self._redis, current, groups, strategy), len(routing)

    @reporting_outages()
    def plan_to_empty(self, group: int) -> tuple[Plan, int]:
        return plan_to_empty(self._redis, group), len(cluster_routing(self._redis))

    @reporting_outages()
    def start(self, plan: Plan) -> Migration:
        """Start the moves, after a short wait for any worker that was only just started."""
        groups, deadline = {move.target for move in plan.moves}, time.monotonic() + _START_SECONDS
        while groups - lease_holders(self._redis, groups).keys() and time.monotonic() < deadline:
            time.sleep(0.05)
        return self._migrations.start(plan)

    @reporting_outages()
    def read(self) -> Migration:
        return self._migrations.read()

    @reporting_outages()
    def cancel(self) -> Migration:
        return self._migrations.cancel()

    @reporting_outages()
    def resume(self) -> Migration:
        return self._migrations.resume()

    def follow(self, migration: Migration) -> Iterator[MigrationProgress]:
        """Yield each change in its progress, until it stops."""
        return self._migrations.follow(migration)
