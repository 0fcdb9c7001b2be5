"""Native libraries whose threads a fork leaves behind, so that the child would wait for ever."""

import os

from headrace.errors import InvalidUsage


class ForkGuard:
    """Remembers which process first used a library, so that its forks can avoid it."""

    def __init__(self) -> None:
        self._process: int | None = None

    def check(self) -> None:
        """Call it before each use of the library."""
        if self._process is None:
            self._process = os.getpid()
        elif self._process != os.getpid():
            raise InvalidUsage(
                "This process was forked from one that had used Headrace, whose threads do not "
                "survive a fork. Start it with multiprocessing.get_context('spawn'), and pass it "
                "the Table or its path."
            )


POLARS = ForkGuard()
OBSTORE = ForkGuard()
