"""An erase beside a service: its Redis's files and its groups' caches."""

import signal

import pytest

import headrace
from headrace import Table
from headrace.cluster import erasing
from support.cluster import up, write_config
from support.processes import wait_until
from support.readers import values
from support.residue import files_holding
from support.tables import rows

pytestmark = pytest.mark.slow

SECRET = "zz-top-secret"


@pytest.mark.parametrize("how", ["command", "function, while stopped", "table, before a start"])
def test_nothing_that_the_service_keeps_has_an_erased_value(cli, how):
    table = {"shards": 2, "options": {"patch_cache": True}}
    write_config(cli.folder, {"people": table}, flower={"enabled": False})
    process, url = up(cli, "--groups", 2)
    client, path = headrace.connect(url), cli.folder / "lake" / "people"
    first = client.upsert("people", [*rows([7], v=SECRET, n=1), *rows(range(6), v="kept", n=1)])
    first.wait(60)
    client.patch("people", rows(range(8), n=2)).wait(60)
    client.upsert("people", rows([7], v=SECRET, n="x"), on_bad_rows="reject").wait(60)
    with pytest.raises(headrace.BadRows):
        client.upsert("people", rows([7], v="a", n=SECRET)).wait(60)
    holders = "".join(files_holding(SECRET, cli.folder))
    assert all(place in holders for place in ("appendonly", "copies", "rejects", "receipts"))
    assert Table.open(path).history({"id": 7})[-1].inputs == (first.id,)

    if how == "command":
        cli("erase", path, "id=7")
    else:
        process.send_signal(signal.SIGINT)
        process.wait(60)
        if how.startswith("function"):
            headrace.erase(path, rows([7]), state_dir=cli.folder / ".headrace")
            assert files_holding(SECRET, cli.folder) == []
        else:
            Table.open(path).erase(rows([7]))
        _, url = up(cli, "--groups", 2)
        wait_until(lambda: not files_holding(SECRET, cli.folder))

    assert files_holding(SECRET, cli.folder) == []
    late = headrace.connect(url).upsert("people", rows([6, 7], v="late")).wait(60)
    assert (late.stale, values(path)) == (1, dict.fromkeys(range(6), "kept") | {6: "late"})


def test_a_newer_push_that_was_accepted_before_is_erased_too(cli, monkeypatch):
    write_config(cli.folder, {"people": {"sequence": "at"}}, flower={"enabled": False})
    _, url = up(cli)
    client, path = headrace.connect(url), cli.folder / "lake" / "people"
    client.upsert("people", rows([7], at=1, v=SECRET)).wait(60)
    workers = cli.processes("headrace_workers") + cli.processes("spawn_main")
    awaited = erasing.await_pushes

    def resume_and_wait(*arguments):
        for worker in workers:
            worker.resume()
        return awaited(*arguments)

    monkeypatch.setattr(erasing, "await_pushes", resume_and_wait)
    for worker in workers:
        worker.suspend()
    receipt = client.upsert("people", rows([7], at=2, v=SECRET))

    headrace.erase(path, rows([7]), state_dir=cli.folder / ".headrace")

    assert (receipt.wait(60).updated, files_holding(SECRET, cli.folder)) == (1, [])
