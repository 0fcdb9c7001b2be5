"""What Headrace's processes do without, so that they start quickly."""

import os
import subprocess
import sys

import pytest

from headrace.cluster.core import names
from headrace.cluster.core.transport.wakeups import publisher
from headrace.service.reporter import Reporter
from headrace.service.service import Service, start_registrar
from headrace.service.supervision.supervisor import Supervisor
from support.files import drop
from support.readers import values

REPORT = (
    "print(os.environ.get('OPENBLAS_NUM_THREADS'), "
    "*sorted({'pandas', 'polars', 'celery', 'redis'} & sys.modules.keys()))"
)


def python(program, *arguments):
    """Unlike the `cli` fixture, this leaves pandas installed."""
    environment = {k: v for k, v in os.environ.items() if k != "OPENBLAS_NUM_THREADS"}
    command = [sys.executable, "-c", f"import atexit, os, sys\n{program}", *map(str, arguments)]
    return subprocess.check_output(command, env=environment, text=True).splitlines()[-1]


def test_a_small_upsert_needs_no_pandas_polars_or_blas_threads(landing, path):
    drop(landing, "a.csv", "id,v\n1,a\n")
    program = f"atexit.register(lambda: {REPORT})\nfrom headrace.cli.main import main\nmain()"

    assert python(program, "upsert", path, landing / "a.csv", "--key", "id") == "1"
    assert values(path) == {1: "a"}


def test_a_program_that_imports_the_library_and_the_tasks_is_left_as_it_is(path, monkeypatch):
    monkeypatch.setenv("HEADRACE_REDIS_URL", "redis://127.0.0.1:1/0")  # Nothing connects to it.
    program = (
        "import headrace, headrace_workers.app\n"
        "headrace.Table.create(sys.argv[1], key='id').upsert([{'id': 1}])\n"
        f"import pandas\n{REPORT}"
    )

    assert python(program, path) == "None celery pandas redis"


@pytest.mark.parametrize("name", ["headrace_workers", "headrace_workers.app"])
def test_celerys_own_command_finds_the_app(name, monkeypatch):
    monkeypatch.setenv("HEADRACE_REDIS_URL", "redis://127.0.0.1:1/0")  # Nothing connects to it.
    program = "from celery.app.utils import find_app\nprint(find_app(sys.argv[1]).main)"

    assert python(program, name) == "headrace"


def test_once_starts_no_maintenance_for_a_table_that_needs_none(cli, landing, path, tmp_path):
    drop(landing, "a.csv", "id,v\n1,a\n")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'run' in sys.orig_argv:  # However busy the machine, this is a short run.\n"
        "    from headrace.service import service\n"
        "    service.SHORT_RUN_SECONDS = 1000\n"
    )
    cli.python_path = str(tmp_path)

    cli("run", landing, path, "--key", "id", "--set", "settle_time=0", "--once")

    logs = {log.stem: log.read_text() for log in (tmp_path / ".headrace" / "logs").iterdir()}
    assert (values(path), logs.keys()) == ({1: "a"}, {"redis", "group0", "beat"})
    assert logs["group0"].count("\n") == 1  # That it serves, and no complaint as it stops.


def test_a_task_in_its_queue_starts_maintenance_once(redis_server):
    url, starts = redis_server.url, []
    registrar = start_registrar(url, [], 1, None, Reporter())
    service = Service(
        Supervisor(None, print), url, registrar, Reporter(), lambda: None, lambda: starts.append(1)
    )
    service.supervise()
    assert not starts

    publisher(url)(names.REFRESH, names.MAINTENANCE_QUEUE, ["orders", 0, {}])
    service.supervise()
    service.supervise()

    assert starts == [1]
