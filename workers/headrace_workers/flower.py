"""Flower, read-only and behind a password. Its `/metrics` has Headrace's metrics too."""

import os

from celery import Celery
from flower.app import Flower
from flower.options import options
from flower.urls import settings as page_settings
from prometheus_client import REGISTRY

from headrace.cluster.core.transport import settings
from headrace.cluster.metrics import ClusterCollector
from headrace.cluster.status import StatusReader
from headrace_workers.tables_page import add_tables_page


def run_flower(app: Celery) -> None:
    """Flower's own command is passed over, because it runs a `flowerconfig.py` that it finds."""
    address, _, port = os.environ[settings.FLOWER_ADDRESS_VARIABLE].rpartition(":")
    options.address, options.port = address, int(port)
    options.basic_auth = [f"{settings.FLOWER_USER}:{os.environ[settings.FLOWER_PASSWORD_VARIABLE]}"]
    options.read_only = True
    options.max_tasks = 10_000
    options.purge_offline_workers = 600
    options.tasks_columns = "name,args,state,result,received,runtime,worker"
    REGISTRY.register(ClusterCollector(reader := StatusReader(settings.redis_url())))
    flower = Flower(capp=app, options=options, **page_settings | {"debug": False})
    add_tables_page(flower, reader)
    flower.start_http_server()
    flower.start()
