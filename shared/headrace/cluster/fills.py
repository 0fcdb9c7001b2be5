"""Fill counts in Redis: one hash a table, with a field of JSON for each place."""

import json
from collections.abc import Callable, Collection
from dataclasses import asdict
from typing import Any, cast

from redis import Redis

from headrace.cluster import names
from headrace.cluster.connection import reporting_outages
from headrace.cluster.registry import LEASE_SECONDS
from headrace.table.fill import Fill
from headrace.table.fill_counts import Result
from headrace.table.layout import Place


class RedisFillStore:
    """The rules stay in `Fill`: a change is made here, and stored unless another came first."""

    def __init__(self, redis: Redis, table: str) -> None:
        self._redis, self._key = redis, names.fills_key(table)

    def update(
        self, places: Collection[Place], change: Callable[[Place, Fill], Result]
    ) -> dict[Place, Result]:
        fields = {place: json.dumps(place) for place in places}

        def attempt(pipeline: Any) -> Any:
            results, changed = {}, {}
            for place, stored in zip(
                fields, pipeline.hmget(self._key, fields.values()), strict=True
            ):
                fill = _decode(stored)
                results[place] = change(place, fill)
                if (encoded := json.dumps(asdict(fill))) != stored:
                    changed[fields[place]] = encoded
            pipeline.multi()
            if changed:
                pipeline.hset(self._key, mapping=changed)
                pipeline.expire(self._key, LEASE_SECONDS)  # The table's registration renews it.
            return results

        if not fields:
            return {}
        with reporting_outages():
            results = self._redis.transaction(attempt, self._key, value_from_callable=True)
        return cast(dict[Place, Result], results)

    def read_all(self) -> dict[Place, Fill]:
        with reporting_outages():
            stored = cast(dict[str, str], self._redis.hgetall(self._key))
        return {
            Place.from_json(*json.loads(field)): _decode(fill) for field, fill in stored.items()
        }


def _decode(stored: str | None) -> Fill:
    fill = Fill(**json.loads(stored or "{}"))
    fill.counts = {int(bucket): keys for bucket, keys in fill.counts.items()}
    return fill
