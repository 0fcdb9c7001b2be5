"""Failpoints: named moments at which a test can make the code fail, stall or lose a race.

Nothing outside the process can enable one, and one that is not enabled costs a dictionary look-up.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_actions: dict["Failpoint", tuple[Callable[..., object], ...]] = {}


class Failpoint:
    """A named moment in the code, at which the actions that a test has enabled are run.

    A module declares one as a constant, and calls it with what a test may want to know. What an
    action returns is ignored, unless the comment on the constant says what True does.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<Failpoint {self.name}>"

    def __call__(self, *context: object) -> bool:
        """Run the enabled actions, which may raise or wait. Return whether any returned True."""
        if self not in _actions:
            return False
        results = [action(*context) for action in _actions.get(self, ())]
        return any(result is True for result in results)

    def enable(self, action: Callable[..., object]) -> None:
        _actions[self] = (*_actions.get(self, ()), action)

    def disable(self, action: Callable[..., object]) -> None:
        _actions[self] = tuple(other for other in _actions.get(self, ()) if other != action)

    @contextmanager
    def enabled(self, action: Callable[..., object]) -> Iterator[None]:
        self.enable(action)
        try:
            yield
        finally:
            self.disable(action)


def disable_all() -> None:
    _actions.clear()
