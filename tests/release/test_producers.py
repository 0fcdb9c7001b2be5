"""Producers and clusters are upgraded apart, so each works with the other's release."""

import pytest

from support.cluster import write_config
from support.processes import wait_until
from support.readers import values

pytestmark = pytest.mark.slow

PRODUCER = """
import headrace

client = headrace.connect()
receipts = [
    client.upsert("t", [{"id": 1, "v": 1}, {"id": 2, "v": 2}], idempotency_key="a"),
    client.upsert("t", [{"id": 1, "v": 1}, {"id": 2, "v": 2}], idempotency_key="a"),
    client.patch("t", [{"id": 1, "v": 3}, {"id": None}], on_bad_rows="reject"),
    client.delete("t", [{"id": 2}]),
    client.upsert("t", [{"id": 9}], idempotency_key="a"),
    client.upsert("t", [{"id": None}]),
    client.upsert("t", [{"v": 1}]),
]
for receipt in receipts:
    try:
        result = receipt.wait(60)
    except headrace.HeadraceError as error:
        print(type(error).__name__)
    else:
        lines = [reject.line for reject in result.rejects]
        print(result.inserted, result.updated, result.deleted, lines, result.repeated)
moved = client.execute_migration(client.calculate_plan(2, 1))
print(moved.state, *moved.moves)
"""
ANSWERS = [
    "2 0 0 [] False",
    "2 0 0 [] True",
    "0 1 0 [2] False",
    "0 0 1 [] False",
    "IdempotencyConflict",
    "BadRows",
    "MissingColumn",
    "completed t shard 1: group 1 to 0",
]


@pytest.mark.parametrize("is_cluster_released", [True, False], ids=["old cluster", "old producer"])
def test_producers_and_clusters_of_both_releases_work_together(
    cli, released_cli, released, monkeypatch, capsys, is_cluster_released
):
    cluster, other = (released_cli, cli) if is_cluster_released else (cli, released_cli)
    write_config(cli.folder, {"t": {"shards": 2}}, groups=2, flower={"enabled": False})
    cluster.start("up")
    wait_until(lambda: "Serving" in cli.stderr)
    monkeypatch.chdir(cli.folder)

    if is_cluster_released:
        exec(PRODUCER, {})
        printed = capsys.readouterr().out
    else:
        printed = released.run(PRODUCER)

    assert printed.splitlines() == ANSWERS
    assert values(cli.folder / "lake" / "t") == {1: 3}
    assert other.json("status")["tables"][0]["routing"] == [0, 0]
    assert cluster.end_all() == []


def test_a_released_producer_reads_the_receipt_of_a_push_that_was_filtered(
    cli, released, monkeypatch
):
    write_config(cli.folder, {"t": {"where": "v > 1"}}, flower={"enabled": False})
    cli.start("up")
    wait_until(lambda: "Serving" in cli.stderr)
    monkeypatch.chdir(cli.folder)
    rows = [{"id": 1, "v": 1}, {"id": 2, "v": 2}]

    printed = released.run(f"print(headrace.connect().upsert('t', {rows}).wait(60).inserted)")

    assert (printed, values(cli.folder / "lake" / "t")) == ("1", {2: 2})
