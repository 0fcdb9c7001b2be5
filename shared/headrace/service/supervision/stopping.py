"""Being asked to stop."""

import signal

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopRequest:
    """A flag that the stop signals set instead of raising, so that none cuts a clean-up short."""

    def __init__(self) -> None:
        self.is_set = False
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._set)

    def _set(self, *signal_and_frame: object) -> None:
        self.is_set = True
