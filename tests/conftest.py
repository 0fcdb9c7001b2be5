import os

import pytest
from hypothesis import HealthCheck, settings

from headrace import failpoints
from support.clock import Clock
from support.processes import Headrace
from support.released import Released
from support.servers.redis_server import RedisServer

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# The tests start hundreds of processes, each of which would otherwise compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(autouse=True)
def private_environment(tmp_path_factory, monkeypatch):
    """Keep the tests away from the user's cache and Redis."""
    for name in [name for name in os.environ if name.startswith("HEADRACE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def no_failpoint_outlives_its_test():
    yield
    failpoints.disable_all()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table"


@pytest.fixture
def landing(tmp_path):
    (tmp_path / "landing").mkdir()
    return tmp_path / "landing"


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def cli(tmp_path):
    """Runs the real command in a scratch folder, and fails the test if a process is left."""
    command = Headrace(tmp_path)
    yield command
    assert command.end_all() == []


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return Released(tmp_path_factory.mktemp("released"))


@pytest.fixture
def released_cli(tmp_path, released):
    """As `cli`, in the same folder, but with the released command."""
    command = Headrace(tmp_path, released.python_path)
    yield command
    assert command.end_all() == []


@pytest.fixture
def redis_server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.stop()


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("SLOW_TESTS"):
        pytest.skip("is slow; set SLOW_TESTS=1.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("TESTS_MAY_NOT_SKIP"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report
