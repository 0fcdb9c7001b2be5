"""`headrace alter` beside a running cluster."""

import pytest

import headrace
from support.processes import wait_until
from support.tables import rows


def test_producers_and_workers_follow_new_options_without_a_restart(start_cluster, cli):
    client = start_cluster({"t": {}}, groups=1).client

    def is_too_large():
        try:
            client.upsert("t", rows(range(1000))).wait(60)
        except headrace.InvalidInput as error:
            return "push_max_bytes" in str(error)

    assert not is_too_large()

    cli("alter", "lake/t", "--set", "push_max_bytes=2kB", "--set", "new_columns=refuse")

    with pytest.raises(headrace.BadRows):
        client.upsert("t", rows([1], extra=1)).wait(60)
    wait_until(is_too_large, 30)
