"""`headrace up`: many tables from one file, with producers and monitoring."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from celery import Celery

import headrace
from headrace import Table
from support.cluster import up, write_config
from support.files import drop
from support.monitoring import Flower, program
from support.processes import wait_until
from support.readers import values
from support.tables import rows

EXAMPLE = Path(__file__).parents[2] / "examples" / "cluster"


def test_folders_producers_and_plain_celery_share_a_cluster_that_one_bad_table_cannot_stop(
    cli, landing
):
    Table.create(cli.folder / "lake" / "broken", key="id").upsert(rows([1]))
    (log := next(cli.folder.glob("lake/broken/_delta_log/*.json"))).rename(
        kept := landing.parent / "kept"
    )
    log.write_text("garbage")
    tables = {"broken": {}, "orders": {"shards": 2}}
    tables["files"] = {"landing": "${INCOMING}", "shards": 2, "options": {"settle_time": 0}}
    write_config(cli.folder, tables, flower={"enabled": False})
    drop(landing, "a.jsonl", rows(range(9), v="landed"))
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("INCOMING", str(landing))
        process, url = up(cli, "--groups", 2)

    plain = Celery(broker=url, backend=url, set_as_current=False)
    for task, records in [
        ("upsert", rows([1, 2], v="a")),
        ("patch", rows([1], v="b")),
        ("delete", rows([2])),
    ]:
        assert "accepted" in plain.send_task(f"headrace.{task}", ["orders", records]).get(60)
    plain.send_task("headrace.upsert", ["orders", rows([3], v="once")], task_id="same").get(60)
    headrace.connect(url).upsert("orders", rows([3], v="later")).wait(60)
    plain.backend.forget("same")
    plain.send_task("headrace.upsert", ["orders", rows([3], v="once")], task_id="same").get(60)
    with pytest.raises(headrace.TableNotFound):
        plain.send_task("headrace.upsert", [str(cli.folder / "lake" / "orders"), rows([9])]).get(60)
    headrace.connect(url).upsert("orders", [{"id": None}], on_bad_rows="reject").wait(60)

    assert values(cli.folder / "lake" / "orders") == {1: "b", 3: "later"}
    assert re.search("Retrying: broken: .* is not a Delta commit", cli.stderr)
    assert "is not a Delta commit" in cli("status").stdout
    waiting = plain.send_task("headrace.upsert", ["broken", rows([2])])
    wait_until(lambda: waiting.state == "RETRY")
    kept.replace(log)

    def figures():
        return {t["name"]: (t["rows"], t["rejects"]) for t in cli.json("status")["tables"]}

    wait_until(lambda: figures() == {"broken": (2, 0), "orders": (2, 1), "files": (9, 0)})
    assert re.search(r"orders .* ago .* 0:1 1:1", cli("status").stdout)
    watching = cli.start("status", "lake/orders", "--watch", "--json")
    assert [json.loads(watching.stdout.readline())["cluster"]["rows"] for _ in range(2)] == [2, 2]
    for each in (watching, process):
        each.send_signal(signal.SIGINT)
        assert each.wait(60) == 0
    lines = [
        line
        for log in cli.folder.glob(".headrace/logs/[gmb]*")
        for line in log.read_text().splitlines()
    ]
    assert sorted(json.loads(line)["level"] for line in lines) == ["info", "info", "warning"]


@pytest.mark.slow
def test_a_push_outlives_the_service_and_shards_keep_their_groups(cli, landing, path):
    drop(landing, "a.jsonl", rows(range(50), v="landed"))
    command = ["run", landing, path, "--key", "id", "--shards", 4, "--set", "settle_time=0"]
    assert cli.json(*command, "--groups", 2, "--once")["inserted"] == 50

    process = cli.start(*command)
    wait_until(lambda: "Watching" in cli.stderr)
    client = headrace.connect((cli.folder / ".headrace" / "redis" / "url").read_text().strip())
    for worker in cli.processes("headrace_workers"):
        worker.suspend()
    receipt = client.upsert("table", rows(range(50), v="pushed"))
    process.kill()
    wait_until(lambda: not cli.processes())
    assert "Also starting group 1" in cli.stderr

    cli.start(*command)
    assert receipt.wait(60).updated == 50


def test_flower_shows_the_workers_and_each_kind_of_task_and_serves_the_metrics(cli):
    chromium = program("chromium", "chromium-browser")
    options = {"compact_min_files": 2, "min_refresh_interval": 0}
    write_config(cli.folder, {"orders": {"shards": 2, "options": options}}, groups=2)
    _, url = up(cli)
    client, flower = headrace.connect(url), Flower(cli)
    site, metrics = flower.site, flower.metrics

    wait_until(
        lambda: sum(v for name, v in metrics().items() if name[0] == "flower_worker_online") == 3
    )
    for keys in (range(20), range(20, 40)):
        client.upsert("orders", rows(keys)).wait(60)
    client.delete("orders", rows(range(10))).wait(60)
    client.execute_migration(client.calculate_plan(2, 1))

    headrace.subscribe(cli.folder / "lake" / "orders", name="search", memory_quota="1MiB").close()

    wanted = {
        ("headrace_table_rows", "orders"): 30,
        ("headrace_table_shards", "0", "orders"): 2,
        ("headrace_table_backlog_pushes", "orders"): 0,
        ("headrace_migration", "completed"): 1,
        ("headrace_group_up", "1"): 1,
        ("headrace_subscription_quota_bytes", "search", "orders"): 2**20,
    }
    wait_until(lambda: wanted.items() <= metrics().items())
    with pytest.raises(OSError, match="401"):
        flower.opener.open(f"{site}/tasks")
    with flower.browsing(chromium) as page:
        page.goto(site)
        for worker in ("group0-", "group1-", "maintenance-"):
            page.get_by_role("link", name=worker).wait_for()
        page.get_by_role("link", name="group0-").click()
        assert url.partition("@")[0].rpartition(":")[2] not in page.content()
        for task, row in {
            "refresh": r"\('orders', \d, \{\}\).*recounted",
            "compact": r"\('orders', \d, \{\}, 0\).*\d files into \d",
            "move": r"\('orders', 1, 1, 0, 'fence'\).*epoch 2",
        }.items():

            def is_shown(task=task, row=row):
                page.goto(f"{site}/tasks?name=headrace.{task}", wait_until="networkidle")
                return re.search(row, page.inner_text("#tasks-table"))

            wait_until(is_shown)


def test_the_example_producer_runs_against_the_example_cluster(cli):
    shutil.copy(EXAMPLE / "headrace.toml", cli.folder)
    up(cli)

    done = subprocess.run(
        [sys.executable, EXAMPLE / "producer.py"], cwd=cli.folder, capture_output=True, text=True
    )

    assert done.stdout.endswith("1 deleted\n"), done.stderr
    assert values(cli.folder / "lake" / "orders", "status")[1] == "shipped"


def test_start_up_warns_of_a_redis_that_may_evict_or_does_not_persist(
    cli, landing, path, redis_server
):
    redis_server.client.config_set("maxmemory-policy", "allkeys-lru", "appendonly", "no")

    done = cli("run", landing, path, "--key", "id", "--once", "--redis", redis_server.url)

    assert "may evict" in done.stderr
    assert "does not persist" in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('partition = ["a"]', "tables.t.partition is not a setting; did you mean 'partition_by'?"),
        ("settle_time = 1", "it is an option, so write options.settle_time."),
        (
            "options.target_rows = 5",
            "tables.t.options.target_rows: There is no option 'target_rows'; did",
        ),
        ('shards = "4"', "tables.t.shards must be a whole number."),
        ("shards = 0", "tables.t: shards must be from 1"),
        ('types.a = "lng"', "tables.t: There is no type 'lng'"),
        ('landing = "${NOT_SET}"', "tables.t.landing needs the environment variable NOT_SET"),
        ('format = "csvv"', "tables.t.format is not a format; did you mean 'csv'?"),
        ("[flwer]", "flwer is not a setting; did you mean 'flower'?"),
        ("key = 5", "is not valid TOML"),
    ],
)
def test_a_mistake_that_leaves_no_table_is_named_before_anything_is_made(cli, line, message):
    (cli.folder / "headrace.toml").write_text(f'[tables.t]\npath = "t"\nkey = "id"\n{line}\n')

    assert message in cli.error("up", status=2)
    assert [entry.name for entry in cli.folder.iterdir()] == ["headrace.toml"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('[tables.u]\npath = "u"', "tables.u: There is no Headrace table at u; to create one, add"),
        ('[tables.u]\npath = "t/u"\nkey = "a"', "tables.u: Its path overlaps that of t"),
        ('[subscriptions.s]\ntables = ["tt"]', "s.tables cannot be 'tt'; did you mean 't'?"),
    ],
)
def test_a_mistake_in_another_section_leaves_a_table_to_be_served(cli, lines, message):
    (cli.folder / "headrace.toml").write_text(f'[tables.t]\npath = "t"\nkey = "id"\n{lines}\n')

    found = cli.json("check", status=2)

    assert (list(found["changes"]), message in found["mistakes"][0]) == (["t"], True)
