"""No view of a cluster is green while a table is stale: status, alerts, logs and Flower."""

import re

import psutil
import pytest
from prometheus_client.samples import Sample
from redis import ResponseError

import headrace
from headrace.cluster import status
from headrace.cluster.core.leases import redis_time
from support.cluster import up, write_config
from support.files import drop
from support.monitoring import Flower, check_alerts, program
from support.processes import wait_until
from support.tables import rows

MARKUP = "<img src=x onerror=document.title='run'>"


def test_each_way_to_go_stale_shows_in_the_status_the_alerts_the_logs_and_flower(
    cli, landing, monkeypatch
):
    promtool, chromium = program("promtool"), program("chromium", "chromium-browser")
    monkeypatch.setenv("HEADRACE_LEASE_SECONDS", "5")
    options = {"settle_time": 0, "max_poll_interval": 1}
    write_config(cli.folder, {"files": {"landing": "landing", "options": options}, "pushed": {}})
    drop(landing, "a.csv", "id,v\n1,a\n")
    _, url = up(cli)
    flower, reader = Flower(cli), status.StatusReader(url)
    headrace.connect(url).upsert("pushed", rows([1], v=1)).wait(60)

    def alerts_once(wanted, *alerts):
        def scrape():
            samples = flower.samples()
            found = {(each.name, *each.labels.values()): each.value for each in samples}
            return wanted.items() <= found.items() and samples

        check_alerts(promtool, cli.folder, wait_until(scrape), alerts)

    parts = {("headrace_parts", role): 1 for role in ("beat", "maintenance", "group")}
    alerts_once(parts | {("headrace_table_rows", "files"): 1, ("headrace_table_rows", "pushed"): 1})
    assert "group 0 is live" in cli("status", "--check").stdout
    with pytest.raises(OSError, match="401"):
        flower.opener.open(f"{flower.site}/tables/rows")

    with flower.browsing(chromium) as page:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(flower.site)
        page.get_by_role("link", name="Tables").click()
        files = page.locator("[data-table=files]")
        files.get_by_text("Healthy").wait_for()

        drop(landing, f"{MARKUP}.csv", "other\n1\n")
        drop(landing, "c.csv", "id\n2\n")
        wrong = {
            (f"headrace_table_{name}", "files"): 1 for name in ("rejected_files", "missing_columns")
        }
        alerts_once(parts | wrong, "FileRejected", "ColumnsMissing")
        assert "files has 1 rejected file" in cli("status", "--check", status=1).stdout
        log = (cli.folder / ".headrace" / "logs" / "group0.log").read_text()
        assert ("A file is rejected" in log, "lacks the columns v" in log) == (True, True)
        files.get_by_text(f"Rejected: {MARKUP}").wait_for()
        files.get_by_text("Needs attention").wait_for()
        assert (page.title(), page.locator("#tables img").count()) == ("Tables", 0)

        landing.rename(landing.with_name("away"))
        wrong[("headrace_table_failures", "files")] = 1
        alerts_once(parts | wrong, "FileRejected", "ColumnsMissing", "TableFailing")
        files.get_by_text("does not exist").wait_for()

        def has_failed_poll():
            page.goto(f"{flower.site}/tasks?state=FAILURE", wait_until="networkidle")
            return re.search(r"headrace.poll.*FAILURE", page.inner_text("#tasks-table"), re.S)

        wait_until(has_failed_poll)
        assert all(url.startswith((flower.site, "data:")) for url in requested)

    with monkeypatch.context() as later:
        later.setattr(status, "redis_time", lambda redis: redis_time(redis) + 600)
        table = reader.read()["tables"][0]
    assert min(table["lag_seconds"], table["unlisted_seconds"]) > 500

    (group,) = (p for p in cli.processes("headrace_workers") if p.cmdline()[-1] == "0")
    (writer,) = (p for p in group.children() if "spawn_main" in " ".join(p.cmdline()))
    writer.suspend()
    receipt = headrace.connect(url).upsert("pushed", rows([2], v=2))

    (beat,) = cli.processes("headrace_scheduler")
    beat.suspend()
    wait_until(lambda: any("No beat" in problem for problem in reader.read()["problems"]))
    wait_until(lambda: "replacing it" in cli.stderr)
    wait_until(lambda: not any("No beat" in problem for problem in reader.read()["problems"]))
    assert not psutil.pid_exists(beat.pid)
    assert (receipt.wait(120).inserted, writer.is_running()) == (1, False)


@pytest.mark.parametrize(
    ("samples", "alerts"),
    [
        ([("redis_up", {}, 0)], ["RedisDown"]),
        ([("redis_writable", {}, 0)], ["RedisRefusesWrites"]),
        ([("parts", {"role": "beat"}, 0), ("parts", {"role": "standby"}, 0)], ["BeatDown"]),
        ([("parts", {"role": "maintenance"}, 0)], ["MaintenanceDown"]),
        ([("group_up", {"group": "1"}, 0)], []),
        ([("group_up", {"group": "1"}, 0), ("table_shards", {"group": "1"}, 2)], ["GroupDown"]),
        ([("migration", {"state": "failed"}, 1)], ["MigrationFailed"]),
        ([("config_mistakes", {}, 1)], ["ConfigMistake"]),
        ([("table_lag_seconds", {}, 301)], ["TableLagging"]),
        ([("table_unlisted_seconds", {}, 1)], ["FoldersUnlisted"]),
        ([("subscription_lag_seconds", {}, 3601)], ["SubscriptionLagging"]),
        ([("topic_lag_messages", {"partition": "1"}, 5), ("topic_lag_seconds", {}, 9)], []),
        (
            [("topic_lag_messages", {"partition": "1"}, 5), ("topic_lag_seconds", {}, 301)],
            ["PartitionLagging"],
        ),
        (
            [("topic_lag_seconds", {}, 51), ("topic_tombstone_retention_seconds", {}, 100)],
            ["TombstonesExpiring"],
        ),
    ],
)
def test_a_rule_fires_on_its_metric(tmp_path, samples, alerts):
    given = {"redis_up": ("redis_up", {}, 1)} | {str(each[:2]): each for each in samples}
    if samples[0][0] == "redis_up":
        del given["redis_up"]
    scraped = [Sample(f"headrace_{name}", labels, value) for name, labels, value in given.values()]

    check_alerts(program("promtool"), tmp_path, scraped, alerts)


def test_no_metrics_at_all_is_an_alert_too(tmp_path):
    check_alerts(program("promtool"), tmp_path, [], ["NotScraped"])


def test_status_says_so_when_redis_cannot_write_to_its_disk(cli, redis_server):
    redis_server.fill_disk()
    with pytest.raises(ResponseError, match="MISCONF"):
        redis_server.client.set("a", 1)

    said = cli("status", "--check", "--redis", redis_server.url, status=1).stdout

    assert "Redis refuses writes" in said
