"""A producer of pushes."""

import time
from contextlib import suppress

import headrace
from headrace.cluster.inbox.inbox import Inbox

_WAITING_MAX = 12


class Producer:
    """Every other push has an idempotency key, and is sent again until it is committed."""

    def __init__(self, cluster, spec):
        self._client, self._spec = cluster.client, spec
        self.pushes = []  # Each one's operation and rows.
        self.numbers = {}  # Of the pushes, by the id of each attempt.
        self.entries = {}  # Each push's id, and whether it is a question, by the entry's id.
        self.results = {}  # By number.
        self.given_up = set()  # Those without a key whose receipts said that they were lost.
        self.uncertain = set()  # Those without a key whose append failed, and may have landed.
        self.lost = set()  # The ids of the attempts whose receipts said so.
        self.resent, self._waiting, self._sending = 0, {}, None

    def step(self, chance, *, is_ending=False):
        """Return whether any push is still waiting."""
        for _ in range(chance.choice([1, 1, 2, 3]) * (not is_ending)):
            if len(self._waiting) < _WAITING_MAX:
                self._waiting[len(self.pushes)] = None
                self.pushes.append(self._spec.push(chance, len(self.pushes)))
        for number, receipt in list(self._waiting.items()):
            started = time.monotonic()
            self._follow(number, receipt)
            if time.monotonic() > started + 1:
                break  # The others would wait for Redis too.
        return bool(self._waiting)

    def _follow(self, number, receipt):
        state, has_key = receipt.state if receipt else "unsent", number % 2
        if state in ("committed", "refused"):
            self.results[number] = receipt.wait()
        elif state == "lost":
            self.lost.add(receipt.id)
            self.resent += has_key
            self._waiting[number] = None
            if has_key:
                return
            self.given_up.add(number)
        elif state != "unsent":
            return
        else:
            self._waiting[number] = self._send(number, f"push {number}" if has_key else None)
            if self._waiting[number] or has_key or number not in self.numbers.values():
                return
            self.uncertain.add(number)
        del self._waiting[number]

    def _send(self, number, key):
        (operation, rows), self._sending = self.pushes[number], number
        given = [] if operation == "truncate" else [rows]
        with suppress(headrace.ServiceError, headrace.TableNotFound, headrace.InboxFull):
            return getattr(self._client, operation)(self._spec.name, *given, idempotency_key=key)


def record_appends(producers):
    append = Inbox.append

    def recorded(inbox, header, *more):
        producer = producers[inbox._table]
        producer.numbers.setdefault(header.push, producer._sending)
        entry = append(inbox, header, *more)
        producer.entries[tuple(entry)] = header.push, bool(header.asks_after)
        return entry

    Inbox.append = recorded
