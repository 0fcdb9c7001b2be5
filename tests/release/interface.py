"""Headrace's public interface, as facts by subject.

`python -m release.interface`, run in `tests/`, writes the released commit's to `interface.txt`.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from deltalake import write_deltalake
from prometheus_client.parser import text_string_to_metric_families

from support.cluster import write_config
from support.files import drop
from support.processes import Headrace, wait_until
from support.released import Released
from support.tables import rows

LISTING = Path(__file__).with_name("interface.txt")
TABLE = "lake/t"
# Each prints JSON, with its exit status. They run in this order.
SERVED = {
    "rebalance --groups 2 --dry-run": 0,
    "rebalance --groups 2": 0,
    "rebalance --status": 0,
    "status": 0,
    f"status {TABLE}": 0,
    f"refresh {TABLE}": 0,
}
UNSERVED = {
    f"upsert {TABLE} more.jsonl": 3,
    f"files {TABLE}": 0,
    f"files {TABLE} a.jsonl --reload": 0,
    f"run landing {TABLE} --once": 0,
    f"rejects {TABLE}": 0,
    f"rejects {TABLE} --replay": 3,
    f"changes {TABLE} --since 0": 0,
    f"changes {TABLE} --since 0 --output debezium": 0,
    f"alter {TABLE} --type w=long --set max_fetchers=1": 0,
    f"compact {TABLE}": 0,
    f"vacuum {TABLE}": 0,
    f"verify {TABLE}": 0,
    "adopt lake/theirs --key id": 0,
    "repair lake/theirs": 0,
}


def declared(python_path=None):
    """Return the names, arguments, flags, options and tasks."""
    program = [sys.executable, "-P", Path(__file__).with_name("declared.py")]
    environment = os.environ | ({"PYTHONPATH": python_path} if python_path else {})
    return json.loads(subprocess.check_output(program, env=environment))


def printed(cli):
    """Return the metrics, and the keys of what each command prints as JSON."""

    def keys(commands):
        for command, status in commands.items():
            lines = cli(*command.split(), "--json", status=status).stdout.splitlines()
            found = {key for line in lines for key in _keys(json.loads(line))}
            yield f"$ headrace {command} --json", sorted(found)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    drop(cli.folder, "landing/a.jsonl", rows(range(9), v="a"))
    drop(cli.folder, "more.jsonl", rows([1, None], v="b"))
    write_deltalake(cli.folder / "lake" / "theirs", pa.table({"id": [1]}))
    table = {"shards": 2, "landing": "landing", "options": {"settle_time": 0}}
    subscriptions = {"s": {"tables": "t"}}
    write_config(cli.folder, {"t": table}, flower={"port": port}, subscriptions=subscriptions)
    service = cli.start("up")

    def settled_metrics():
        found, last = (
            _metrics(port),
            {"headrace_table_version", "headrace_subscription_lag_seconds"},
        )
        return last <= found.keys() and found

    metrics = wait_until(settled_metrics)
    worker = cli.start("worker", "--group", 1)
    wait_until(lambda: "Serving group 1" in cli.stderr)
    facts = dict(keys(SERVED))
    for process in (worker, service):
        process.terminate()
        process.wait(60)
    facts["metrics"] = [f"{name}{{{', '.join(labels)}}}" for name, labels in metrics.items()]
    return facts | dict(keys(UNSERVED))


def _keys(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from _keys(item, f"{prefix}.{key}")


def _metrics(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return {s.name: sorted(s.labels) for s in samples if s.name.startswith("headrace_")}
    return {}


def read_listing():
    blocks = (block.splitlines() for block in re.split(r"\n(?=\S)", LISTING.read_text()))
    return {subject: [fact.strip() for fact in facts] for subject, *facts in blocks}


def write_listing():
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as folder:
        os.environ["HEADRACE_CACHE_DIR"] = f"{folder}/cache"
        python_path = Released(Path(code)).python_path
        cli = Headrace(Path(folder), python_path)
        try:
            interface = declared(python_path) | printed(cli)
        finally:
            cli.end_all()
    blocks = ("\n    ".join([subject, *facts]) for subject, facts in interface.items())
    LISTING.write_text("\n".join(blocks) + "\n")


if __name__ == "__main__":
    write_listing()
