import threading
from collections import defaultdict
from contextlib import contextmanager

from celery import Celery


@contextmanager
def watching_tasks(url):
    """Yield the results of each task that succeeds, by its name, with the worker that ran it."""
    app = Celery(broker=url, set_as_current=False)
    names, results, listening = {}, defaultdict(list), threading.Event()

    def succeeded(event):
        results[names.get(event["uuid"])].append((event["hostname"], event["result"]))

    handlers = {
        "task-received": lambda e: names.update({e["uuid"]: e["name"]}),
        "task-succeeded": succeeded,
    }
    with app.connection() as connection:
        receiver = app.events.Receiver(connection, handlers)
        receiver.on_iteration = listening.set
        thread = threading.Thread(target=receiver.capture, kwargs={"wakeup": False}, daemon=True)
        thread.start()
        listening.wait()
        try:
            yield results
        finally:
            receiver.should_stop = True
            thread.join()
