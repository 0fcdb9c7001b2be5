"""Counting how often a group's worker dies in a job, so that the table's status can say so."""

from contextlib import suppress

from redis import RedisError

from headrace.cluster.core.registry import Registry

# The crash guard takes three or four deaths for each piece of input that it sets aside.
_DEATHS_MAX = 20


class Deaths:
    """The jobs of one queue that earlier processes died in, until this one has got through them."""

    def __init__(self, registry: Registry, queue: str) -> None:
        self._registry, self._queue = registry, queue
        self._counts: dict[tuple[str, str], int] = {}

    def note_crash(self, task: str, name: str) -> None:
        with suppress(RedisError):
            self._counts[task, name] = self._registry.count_unfinished(name, self._job(task)) + 1
            if self._is_endless(task, name):  # The next run deserves as many tries.
                self._registry.note_ended(name, self._job(task))
            self._report(task, name)

    def note_turn(self, task: str, name: str, *, is_provisional: bool) -> None:
        """A provisional turn was passed before each crash too, so it shows nothing."""
        if (task, name) not in self._counts:
            return
        with suppress(RedisError):
            if is_provisional:
                self._registry.keep_unfinished(name, self._job(task))
                self._report(task, name)
            else:
                self._registry.note_ended(name, self._job(task))
                del self._counts[task, name]

    def note_stop(self) -> None:
        """A stop in the middle of a sync leaves the same marker as a crash."""
        with suppress(RedisError):
            for task, name in list(self._counts):
                self._registry.note_ended(name, self._job(task))

    def _report(self, task: str, name: str) -> None:
        if self._counts[task, name] > 1:
            self._registry.note_failure(
                name,
                task,
                self._queue,
                f"The worker keeps dying in {task}; check its memory, and its log.",
                is_transient=not self._is_endless(task, name),
                adds_up=False,  # The crash guard may yet find the cause.
            )

    def _is_endless(self, task: str, name: str) -> bool:
        return self._counts[task, name] >= _DEATHS_MAX

    def _job(self, task: str) -> str:
        return f"{task} {self._queue}"
