"""Run a seeded fault campaign on a real cluster, and check all that it leaves.

cd tests && python -m campaign [--faults 1000] [--seed 0]

The seed fixes the faults and the rows, but not the timing. Each kind of fault comes at least once.
"""

import argparse
import os
import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
from redis import RedisError

from campaign import checks
from campaign.faults import LEASE_SECONDS, Faults
from campaign.load import Load
from campaign.planted.safeguards import REMOVALS
from headrace import Table
from headrace.sources.landing.seen_log import SOURCES, SeenLog
from headrace.table.core.subscriptions import subscription_status
from support.cluster import Cluster
from support.processes import Headrace, wait_until
from support.servers.redis_server import RedisServer
from support.tables import open_view

SHARDS = 4
OPTIONS = {
    "settle_time": 0,
    "target_row_num": 40,
    "min_refresh_interval": 5,
    "checkpoint_interval": 25,
}
OPTIONS |= {"history_retention": 20, "allow_short_history": True}


def outstanding(cluster, load):
    """Return, by name, all that a drained cluster would not have."""
    try:
        figures, store = cluster.figures(), open_view(load.path)
    except RedisError as error:
        return {"Redis": error}
    totals = store.at_latest(lambda: store.state.totals)
    loaded = sum(counts.get("files_loaded", 0) for counts in totals.values())
    logs = [SeenLog(store, source) for source in totals if source.startswith(f"{SOURCES}/")]
    for log in logs:
        log.catch_up()
    lags = [subscription["lag_versions"] for subscription in subscription_status(store)]
    found = {
        "files": max(0, len(load.files) - loaded),
        "files that a shard lacks": sum(log.waiting for log in logs),  # Only shard 0 counts files.
        "unregistered": not figures["tables"],
        "pushes": sum(table["backlog_pushes"] for table in figures["tables"]),
        "failures": [failure for table in figures["tables"] for failure in table["failures"]],
        "migration": figures["migration"]["state"] == "running" and figures["migration"],
        "copies of an index": [path.name for path in load.path.glob("_headrace/moves/*")],
        "versions for the feed": lags[0] if lags else "all",
    }
    return {name: left for name, left in found.items() if left}


def await_drained(cluster, load):
    try:
        wait_until(lambda: not outstanding(cluster, load), seconds=120)
    except AssertionError:
        raise AssertionError(f"The cluster has not drained: {outstanding(cluster, load)}") from None


def run(folder, arguments):
    chance, fired, started = random.Random(arguments.seed), Counter(), time.monotonic()
    for inner in ("server", "work/landing"):
        (folder / inner).mkdir(parents=True)
    columns = pa.schema({"id": pa.int64(), "v": pa.string(), "w": pa.string()})
    Table.create(folder / "work/lake/t", key="id", shards=SHARDS, schema=columns, options=OPTIONS)
    with ExitStack() as stack:
        stack.callback((server := RedisServer(folder / "server")).stop)
        stack.callback((cli := Headrace(folder / "work")).end_all)
        (cli.folder / "orders").mkdir()
        (cli.folder / "maintained").touch()
        cluster = Cluster(cli, server.url, {"t": {"landing": "landing"}}, groups=2)
        cluster.start("standby", "worker", "--standby")
        with Load(cluster, arguments.seed) as load:
            faults = Faults(cluster, server, load, chance).all
            kinds = [kind for kind in faults if arguments.only in kind]
            more = chance.choices(
                kinds, [faults[k][0] for k in kinds], k=max(0, arguments.faults - len(kinds))
            )
            for kind in chance.sample([*kinds, *more], len(kinds) + len(more)):
                faults[kind][1]()
                fired[kind] += 1
                print(f"{time.monotonic() - started:6.1f} s  {fired.total():5}  {kind}", flush=True)
                load.check_running()
                # The other faults strike while the cluster is still recovering.
                if chance.random() < 0.6:
                    load.await_progress()
            wait_until(lambda: min(checks.count_maintenance(load).values()) > 0, seconds=120)
            load.finish()
            await_drained(cluster, load)
            for worker in cluster.workers.values():
                worker.terminate()
            wait_until(lambda: not cli.processes())
            wait_until(lambda: subscription_status(open_view(load.path))[0]["lag_versions"] == 0)
        history = checks.check_every_version(load, SHARDS)
        syncpoints = checks.check_the_feed(load, history)
        done = checks.count_maintenance(load)
        checks.check_no_leaks(load, server.client)
    for kind, count in fired.most_common():
        print(f"{count:6}  {kind}")
    print(
        f"Survived {fired.total():,} faults. {len(history):,} versions and {syncpoints:,} "
        f"syncpoints are right, from {len(load.pushes):,} pushes ({load.resent:,} lost and sent "
        f"again, {len(load.given_up):,} lost and given up) and "
        f"{len(load.files):,} files. Meanwhile: "
        + ", ".join(f"{count:,} {name}" for name, count in done.items())
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="only the faults whose names have this")
    parser.add_argument("--without", choices=REMOVALS, default="", help="take a safeguard out")
    parser.add_argument("--keep", type=Path, help="work in this new folder, and keep it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).absolute()
        os.environ["PYTHONPATH"] = os.pathsep.join(
            [str(Path(__file__).parent / "planted"), *filter(None, [os.environ.get("PYTHONPATH")])]
        )
        os.environ["HEADRACE_CACHE_DIR"] = str(folder / "cache")
        os.environ["HEADRACE_LEASE_SECONDS"] = str(LEASE_SECONDS)
        os.environ["WITHOUT"] = arguments.without
        run(folder, arguments)


if __name__ == "__main__":
    main()
