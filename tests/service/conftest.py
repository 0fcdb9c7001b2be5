from pathlib import Path

import pytest

from support.cluster import Cluster


@pytest.fixture
def faults(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent.parent / "support" / "faults"))


@pytest.fixture
def start_cluster(cli, redis_server, faults):
    return lambda tables, **keywords: Cluster(cli, redis_server.url, tables, **keywords)
