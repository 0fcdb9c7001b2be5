"""A part may fail under a fault, but not with an error that nobody has foreseen."""

import json
import re

# What a lack of memory, of time or of Redis may raise anywhere, even in Celery's own code.
_FORESEEN = re.compile(
    "MemoryError|bad_alloc|failed to map segment|thread|WorkerLostError|TimeLimitExceeded|"
    r"BrokenPipeError|Errno (5|12|28)\b|redis\.|kombu\."
)
_TRACEBACK = re.compile(r"^Traceback .*\n(?: .*\n)*.*", re.MULTILINE)


def check_logs(cluster):
    for host in cluster.parts.values():
        path = cluster.site.logs / f"{host.name}.log"
        text = path.read_text(errors="replace") if path.exists() else ""
        records = re.findall(r'"traceback": ("(?:[^"\\]|\\.)*")', text)
        for traceback in (*_TRACEBACK.findall(text), *map(json.loads, records)):
            # Release 0.1 knows nothing of the parts that are replacing it.
            is_own = "/headrace" in traceback and "/released/" not in traceback
            assert not is_own or _FORESEEN.search(traceback.strip().splitlines()[-1]), traceback
