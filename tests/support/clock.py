import time


class Clock:
    """Starts at the real time, so that it can be compared with files' times."""

    def __init__(self):
        self.now = float(int(time.time()))

    def __call__(self):
        return self.now
