"""`headrace mirror`, on a PostgreSQL of its own. Each part checks the lake against the source.

python benchmarks/mirror.py backlog [--rows 1000000] [--changes 1000000]
    draining a slot, beside pg_recvlogical and Debezium (which needs Maven and TRINO_JAVA)
python benchmarks/mirror.py latency [--rows 1000000] [--rate 1000] [--seconds 30]
    from a commit until it is readable in the Delta table
python benchmarks/mirror.py copy [--rows 10000000]
    the first copy, beside DuckDB's copy to Parquet
python benchmarks/mirror.py tables [--tables 100] [--rows 10000] [--rate 1000] [--seconds 30]
    the memory of all processes, while many tables are copied and then change
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import psycopg

import mirror_peers as peers
from cluster import describe

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.processes import wait_until
from support.servers.postgres import running_postgres

DEFAULT_ROWS = {"backlog": 1_000_000, "latency": 1_000_000, "copy": 10_000_000, "tables": 10_000}
# Neither a vacuum nor a checkpoint may fall into one contender's run.
SETTINGS = {"autovacuum": "off", "max_wal_size": "16GB", "checkpoint_timeout": "1h"}

# A transaction inserts 3 orders, updates 3 recent ones and 3 anywhere, and deletes the oldest.
TRANSACTION_CHANGES, TRANSACTION_INSERTS = 10, 3
NEW_ORDER = """
n, random() * 100000, (ARRAY['open', 'paid', 'shipped'])[1 + n % 3], random() * 10000,
round(random() * 100000) / 100, n % 3 = 0, CASE WHEN n % 2 = 0 THEN 'Leave it at door ' || n END,
DATE '2026-01-01' + (n % 400)::int, clock_timestamp(), clock_timestamp()
"""
ORDERS = """
CREATE TABLE {table} (
    id bigint, customer_id integer, status text, amount numeric(12, 2), weight float8,
    paid boolean, note text, due date, created_at timestamp, updated_at timestamptz
);
INSERT INTO {table} SELECT {order} FROM generate_series(1, {rows}) n;
ALTER TABLE {table} ADD PRIMARY KEY (id);
VACUUM (FREEZE, ANALYZE) {table};
CREATE FUNCTION change_{table}(turn bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    newest bigint := {rows} + 3 * turn;
    live bigint := newest - turn + 1;
    chosen bigint;
BEGIN
    INSERT INTO {table} SELECT {order} FROM generate_series(newest - 2, newest) n;
    FOR i IN 1..6 LOOP
        chosen := newest - floor(random() * CASE WHEN i > 3 THEN live ELSE least(live, 10000) END);
        UPDATE {table} SET status = 'shipped', amount = amount + 1, paid = true, updated_at = now()
        WHERE id = chosen;
    END LOOP;
    DELETE FROM {table} WHERE id = turn;
END $$;
"""
BACKLOG = """
SELECT setseed(0);
DO $$ BEGIN FOR turn IN 1..{} LOOP PERFORM change_orders(turn); COMMIT; END LOOP; END $$;
"""


def create_orders(database, tables, rows):
    scripts = (ORDERS.format(table=table, rows=rows, order=NEW_ORDER) for table in tables)
    database.run(f"SELECT setseed(0); {''.join(scripts)} CHECKPOINT;")
    os.sync()


def change_steadily(database, tables, arguments):
    """Change the tables in turn, on a timetable. Return when each transaction was sent."""
    rate, times = arguments.rate / TRANSACTION_CHANGES, []
    with psycopg.connect(peers.url_of(database), autocommit=True) as connection:
        started = time.perf_counter()
        for number in range(round(arguments.seconds * rate)):
            time.sleep(max(0, started + number / rate - time.perf_counter()))
            turn, index = divmod(number, len(tables))
            times.append(time.perf_counter())
            connection.execute(f"SELECT change_{tables[index]}({turn + 1})")
    kept_rate = len(times) * TRANSACTION_CHANGES / (time.perf_counter() - started)
    print(f"{len(times) * TRANSACTION_CHANGES:,} changes were made, {kept_rate:,.0f} a second.")
    return np.array(times)


def mirror_command(database, folder, *flags):
    places = [peers.url_of(database), folder / "lake", "--state-dir", folder / "state"]
    return [sys.executable, "-m", "headrace", "mirror", *places, *flags]


@contextmanager
def mirroring(database, folder):
    """Start the mirror, and yield its process at once, so that its start can be measured too."""
    command = mirror_command(database, folder)
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as mirror:
        try:
            yield mirror
        finally:
            mirror.terminate()
            mirror.wait()


def wait_until_mirroring(mirror):
    said = ""
    while "Mirroring" not in (line := mirror.stderr.readline()):
        said += line
        if not line:
            sys.exit(f"headrace mirror did not start:\n{said}")
    threading.Thread(target=sys.stderr.writelines, args=[mirror.stderr], daemon=True).start()


def delta_scan(folder, table, version=None):
    at = "" if version is None else f", version = {version}"
    return f"delta_scan('{folder}/lake/public/{table}'{at})"


def log_file(folder, table, version):
    return folder / "lake" / "public" / table / "_delta_log" / f"{version:020}.json"


def newest_order(reader, scan):
    return reader.execute(f"SELECT max(id) FROM {scan}").fetchone()[0]


def wait_for_lake(mirror, database, folder, tables):
    """Every transaction inserts, so a table that has the newest order has every change."""
    reader = peers.connect_duckdb()

    def has_order(table, key):
        time.sleep(0.1)
        if mirror.poll() is not None:
            sys.exit(f"headrace mirror exited with {mirror.returncode}.")
        is_created = any(log_file(folder, table, 0).parent.glob("*.json"))
        return is_created and newest_order(reader, delta_scan(folder, table)) == key

    for table in tables:
        key = int(database.run(f"SELECT max(id) FROM {table}"))
        wait_until(partial(has_order, table, key), 600)


def check_rows(database, table, *scans):
    """Compare the count and a sum of the rows' hashes, as DuckDB reads both sides."""
    reader = peers.connect_duckdb()
    source = f"postgres_scan('{peers.url_of(database)}', 'public', '{table}')"
    columns = reader.execute(f"DESCRIBE FROM {source}").fetchall()
    row = ", ".join(f"{name}::{kind}" for name, kind, *_ in columns)
    expected, *found = (
        reader.execute(f"SELECT count(*), sum(hash({row})) FROM {scan}").fetchone()
        for scan in (source, *scans)
    )
    for scan, totals in zip(scans, found, strict=True):
        if totals != expected:
            sys.exit(f"{scan} differs from its source: {totals[0]:,} rows, and {expected[0]:,}.")


def server_cpu_seconds(database):
    """Return the CPU of all the connections that have ended, once no walsender is left."""
    pid = database.run("SELECT pg_read_file('postmaster.pid')").split()[0]
    wait_until(lambda: database.run("SELECT count(*) FROM pg_stat_replication").strip() == "0")
    time.sleep(0.5)
    return sum(psutil.Process(int(pid)).cpu_times()[2:4])


def print_parts(title, parts, scale):
    figures = "; ".join(f"{part} {value * scale:,.1f}" for part, value in parts.most_common())
    print(f"{title}: {figures}.")


def print_target(target, figure, is_met):
    print(f"{'Met' if is_met else 'MISSED'}: {target} ({figure}).")


def backlog(database, folder, arguments):
    transactions = arguments.changes // TRANSACTION_CHANGES
    changes, once = transactions * TRANSACTION_CHANGES, mirror_command(database, folder, "--once")
    create_orders(database, ["orders"], arguments.rows)
    peers.run_measured(once, folder)
    peers.make_slots(database)
    database.run(BACKLOG.format(transactions))
    end_lsn = database.run("SELECT pg_current_wal_lsn()").strip()
    database.run("CHECKPOINT")
    commands = {"Headrace": once, "pg_recvlogical": peers.recvlogical_command(database, end_lsn)}
    if "TRINO_JAVA" in os.environ:
        commands["Debezium"] = peers.debezium_command(database, changes, folder)
    os.sync()

    print(f"{changes:,} changes to {arguments.rows:,} orders. CPU is in seconds for a million.")
    ratios = "Our time / theirs | Our CPU / theirs"
    print(f"| | Seconds | Changes a second | CPU | Walsender's CPU | Peak MB | {ratios} |")
    print("|---|---|---|---|---|---|---|---|")
    costs, scale = {}, 1e6 / changes
    for name, command in commands.items():
        before = server_cpu_seconds(database)
        costs[name] = cost = peers.run_measured(command, folder)
        server, ours = server_cpu_seconds(database) - before, costs["Headrace"]
        print(
            f"| {name} | {cost.seconds:.1f} | {changes / cost.seconds:,.0f} "
            f"| {cost.cpu_seconds * scale:.1f} | {server * scale:.1f} "
            f"| {cost.peak_bytes / 1e6:,.0f} | {ours.seconds / cost.seconds:.2f}x "
            f"| {ours.cpu_seconds / cost.cpu_seconds:.2f}x |"
        )
    check_rows(database, "orders", delta_scan(folder, "orders"))
    print("The rows are right. Start-up is included, and only Headrace writes the changes down.")
    print("dlt was not run: its `pg_replication` source is not published as a package.")
    print_parts("Our CPU by process", ours.cpu_by_part, scale)
    cpu, rate = ours.cpu_seconds * scale, changes / ours.seconds
    print_target("at most 12 s of CPU for a million", f"{cpu:.1f}", cpu <= 12)
    print_target("60,000 changes a second or more", f"{rate:,.0f}", rate >= 60_000)
    if "Debezium" in costs:
        share = ours.cpu_seconds / costs["Debezium"].cpu_seconds
        print_target("under half of Debezium's CPU", f"{share:.2f}x", share < 0.5)
    else:
        print("Debezium was not run: set TRINO_JAVA to the `java` of a JDK.")


@contextmanager
def watching_log(folder, table):
    """Yield when each new version of a table appeared. It reads nothing, so it costs little."""
    names = (file.stem for file in log_file(folder, table, 0).parent.glob("*.json"))
    first = 1 + max(int(name) for name in names if name.isdigit())
    seen, has_ended = {}, threading.Event()

    def watch():
        is_last_look = False
        while not is_last_look:
            is_last_look = has_ended.wait(0.005)
            while log_file(folder, table, version := first + len(seen)).exists():
                seen[version] = time.perf_counter()

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        has_ended.set()
        watcher.join()


def latency(database, folder, arguments):
    create_orders(database, ["orders"], arguments.rows)
    peers.run_measured(mirror_command(database, folder, "--once"), folder)
    with mirroring(database, folder) as mirror:
        wait_until_mirroring(mirror)
        with watching_log(folder, "orders") as seen:
            sent = change_steadily(database, ["orders"], arguments)
            wait_for_lake(mirror, database, folder, ["orders"])
    check_rows(database, "orders", delta_scan(folder, "orders"))
    reader = peers.connect_duckdb()
    newest = [newest_order(reader, delta_scan(folder, "orders", version)) for version in seen]
    inserted = arguments.rows + TRANSACTION_INSERTS * np.arange(1, len(sent) + 1)
    waits = np.array(list(seen.values()))[np.searchsorted(newest, inserted)] - sent
    print(f"The rows are right. In {len(seen):,} versions, commit to readable: {describe(waits)}.")
    print_target("a median under 1 s", f"{np.median(waits):.2f}", np.median(waits) < 1)


def copy(database, folder, arguments):
    create_orders(database, ["orders"], arguments.rows)
    commands = {
        "Headrace": mirror_command(database, folder, "--once"),
        "DuckDB, to Parquet": peers.duckdb_command(database, file := folder / "orders.parquet"),
    }
    print(f"The first copy of {arguments.rows:,} orders, start-up included.")
    print("| | Seconds | Rows a second | CPU seconds | The server's | Peak MB |")
    print("|---|---|---|---|---|---|")
    costs = []
    for name, command in commands.items():
        before = server_cpu_seconds(database)
        costs.append(cost := peers.run_measured(command, folder))
        print(
            f"| {name} | {cost.seconds:.1f} | {arguments.rows / cost.seconds:,.0f} "
            f"| {cost.cpu_seconds:.1f} | {server_cpu_seconds(database) - before:.1f} "
            f"| {cost.peak_bytes / 1e6:,.0f} |"
        )
        os.sync()
    check_rows(database, "orders", delta_scan(folder, "orders"), f"'{file}'")
    print("The rows are right.")
    ours, theirs = costs
    print_parts("Our CPU by process", ours.cpu_by_part, 1)
    print_parts("Our MB by process, at the peak", ours.peak_by_part, 1e-6)
    ratio = ours.seconds / theirs.seconds
    print_target("within twice DuckDB's time", f"{ratio:.2f}x", ratio <= 2)


def tables(database, folder, arguments):
    names = [f"orders_{number}" for number in range(arguments.tables)]
    create_orders(database, names, arguments.rows)
    with mirroring(database, folder) as mirror:
        with peers.sampling(mirror.pid) as copying:
            wait_until_mirroring(mirror)
            wait_for_lake(mirror, database, folder, names)
        with peers.sampling(mirror.pid) as following:
            change_steadily(database, names, arguments)
            wait_for_lake(mirror, database, folder, names)
    for name in names:
        check_rows(database, name, delta_scan(folder, name))
    print(f"The rows are right, in {len(names):,} tables that began with {arguments.rows:,} each.")
    for phase, cost in {"Copying": copying, "Following": following}.items():
        title = f"{phase}: {cost.peak_bytes / 1e6:,.0f} MB of private memory at the peak"
        print_parts(title, cost.peak_by_part, 1e-6)
    peak = max(copying.peak_bytes, following.peak_bytes)
    print_target("under 1 GB", f"{peak / 1e6:,.0f} MB", peak < 1e9)


def main():
    parts = {part.__name__: part for part in (backlog, latency, copy, tables)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--rows", type=int, help="in each table, at the start")
    parser.add_argument("--changes", type=int, default=1_000_000, help="in the backlog")
    parser.add_argument("--rate", type=int, default=1000, help="changes a second")
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--tables", type=int, default=100)
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in given.parts:
        arguments = argparse.Namespace(**vars(given) | {"rows": given.rows or DEFAULT_ROWS[name]})
        with running_postgres() as database, tempfile.TemporaryDirectory(dir=given.folder) as path:
            folder = Path(path).resolve()
            os.environ["HEADRACE_CACHE_DIR"] = str(folder / "cache")
            for setting, value in SETTINGS.items():
                database.run(f"ALTER SYSTEM SET {setting} = '{value}'; SELECT pg_reload_conf()")
            print(f"\n{name}, on PostgreSQL {database.run('SHOW server_version').split()[0]}")
            parts[name](database, folder, arguments)


if __name__ == "__main__":
    main()
