"""A shop's folder as the released commit left it: a table, its landing folder and Redis's data.

`python -m release.shop`, run in `tests/`, makes `shop.tar.xz` again. It works in `/srv/shop`,
because a table and Redis both store absolute paths.
"""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from support.files import drop
from support.processes import Headrace, wait_until
from support.released import Released
from support.servers.redis_server import RedisServer

ARCHIVE = Path(__file__).with_name("shop.tar.xz")
HOME = Path("/srv/shop")
TABLE = "lake/orders"
CONFIG = """\
flower.enabled = false

[tables.orders]
path = "lake/orders"
key = ["id"]
sequence = ["rev"]
partition_by = ["region"]
shards = 2
landing = ["landing"]
types = { qty = "integer", zip = "string" }

[tables.orders.options]
settle_time = 0
max_files_per_batch = 1
log_compact_interval = 3
checkpoint_interval = 5
compact_min_files = 100
compact_masked_percent = 100
# Nothing expires, however late the tests run.
history_retention = "36500d"
tombstone_retention = "36500d"
idempotency_retention = "36500d"
reject_retention = "36500d"
subscription_retention = "36500d"
"""


def order(key, rev=1, qty=1):
    return {"id": key, "rev": rev, "region": "us" if key < 5 else "eu", "qty": qty, "zip": "01"}


# Each write is its operation, its rows and its idempotency key.
FILES = {f"{n}.jsonl": [order(2 * n), order(2 * n + 1)] for n in range(5)}
MISFIT = order(20, qty=2.5)
WRITES = [
    ("upsert", [order(key) for key in range(100, 6100)], None),
    # Scattered, and so many that their vectors are not inline.
    ("upsert", [order(key, 2) for key in range(100, 6100, 2)], None),
    # With the sequence unchanged, so a file that loaded again would undo it.
    ("upsert", [order(key, qty=5) for key in (0, 2, 4, 6, 8, 101)], "restock"),
    ("delete", [{"id": 1, "rev": 5}], None),
]
COMMITTED_PUSH = ("upsert", [order(30)], "sent")
UNREAD_WRITE = ("upsert", [order(3, 2, qty=3)], None)  # The subscription stands before it.
WAITING_PUSHES = [
    ("upsert", [order(40), order(41)], "waiting"),
    ("patch", [{"id": 40, "rev": 1, "qty": 7}], None),
    ("delete", [{"id": 41, "rev": 1}, {"id": 5, "rev": 1}], None),
]


def unpack(folder):
    """Git keeps no file's time, and `tarfile` rounds it, but the seen log knows files by it."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
        for member in archive:
            modified_ns = int(member.pax_headers["mtime"].replace(".", ""))
            os.utime(folder / member.name, ns=(modified_ns, modified_ns))


def _pack():
    def exact(member):
        modified_ns = (HOME / member.name).stat().st_mtime_ns
        member.pax_headers["mtime"] = f"{modified_ns // 10**9}.{modified_ns % 10**9:09}"
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(ARCHIVE, "w:xz", format=tarfile.PAX_FORMAT) as archive:
        for name in ["headrace.toml", "landing", "lake", ".headrace/redis/appendonlydir"]:
            archive.add(HOME / name, name, filter=exact)


def _write(released, cli):
    def send(writes, through):
        released.run(
            f"""
            import json
            for operation, rows, key in json.load(open(sys.argv[1])):
                {through}
            """,
            drop(HOME, "writes.json", json.dumps(writes)),
        )

    def loaded():
        lines = cli("files", TABLE, "--json").stdout.splitlines()
        return all(json.loads(line)["status"] == "loaded" for line in lines)

    write = f"getattr(Table.open('{TABLE}'), operation)(rows, idempotency_key=key)"
    push = "getattr(headrace.connect(), operation)('orders', rows, idempotency_key=key)"
    (HOME / "headrace.toml").write_text(CONFIG)
    (HOME / "landing").mkdir()
    service = cli.start("up")
    wait_until(lambda: "Serving" in cli.stderr)
    for number, (name, records) in enumerate(FILES.items()):
        drop(HOME / "landing", name, [*records, *[MISFIT] * (number == 4)], 1.7e9 + number / 7)
        wait_until(loaded)
        if number == 2:
            wait_until(lambda: list(HOME.glob(f"{TABLE}/_headrace/*/*/compaction-*")))
    send([COMMITTED_PUSH], f"{push}.wait(60)")
    wait_until(lambda: list(HOME.glob(f"{TABLE}/_delta_log/*.checkpoint.parquet")))
    service.terminate()
    service.wait(60)
    send(WRITES, write)
    cli("changes", TABLE, "--name", "search")
    send([UNREAD_WRITE], write)

    server = RedisServer(HOME / ".headrace")
    try:
        send(WAITING_PUSHES, push)
        _save_as_commands(server.client)
    finally:
        server.stop()


def _save_as_commands(redis):
    """Redis and Valkey cannot read each other's snapshots, but both replay commands."""
    for key in list(redis.scan_iter()):
        # Celery's keys, and those that are about to expire, name the host.
        if not key.startswith("headrace:") or redis.ttl(key) >= 0:
            redis.delete(key)
    redis.config_set("aof-use-rdb-preamble", "no")
    redis.bgrewriteaof()
    wait_until(lambda: not redis.info("persistence")["aof_rewrite_in_progress"])
    wait_until(lambda: not list(HOME.glob(".headrace/redis/appendonlydir/*.rdb")))


def make():
    with tempfile.TemporaryDirectory() as code:
        released = Released(Path(code))
        HOME.mkdir()
        os.chdir(HOME)
        os.environ["HEADRACE_CACHE_DIR"] = str(HOME / "cache")
        cli = Headrace(HOME, released.python_path)
        try:
            _write(released, cli)
            _pack()
        finally:
            cli.end_all()
            shutil.rmtree(HOME)


if __name__ == "__main__":
    make()
