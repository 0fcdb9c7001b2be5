"""Watching a cluster as its operators do: in a browser, and with Prometheus's alert rules."""

import base64
import json
import re
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from prometheus_client.parser import text_string_to_metric_families

RULES = Path(__file__).parents[2] / "monitoring" / "alerts.yml"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def program(*names):
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip(f"{names[0]} is not on PATH.")
    return found


class Flower:
    """The Flower that `headrace up` has started."""

    def __init__(self, cli):
        self.site = re.search(r"http://127.0.0.1:\d+", cli.stderr)[0]
        self._password = (cli.folder / ".headrace" / "flower-password").read_text().strip()
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def samples(self):
        with suppress(OSError):
            text = self.opener.open(f"{self.site}/metrics").read().decode()
            return [s for family in text_string_to_metric_families(text) for s in family.samples]
        return []

    def rows_of_tables(self):
        """Return the HTML that the Tables page fetches again and again."""
        login = base64.b64encode(f"headrace:{self._password}".encode()).decode()
        headers = {"Authorization": f"Basic {login}"}
        with suppress(OSError):
            request = urllib.request.Request(f"{self.site}/tables/rows", headers=headers)
            return self.opener.open(request).read().decode()
        return ""

    def metrics(self):
        return {(sample.name, *sample.labels.values()): sample.value for sample in self.samples()}

    @contextmanager
    def browsing(self, chromium):
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=chromium, args=[*QUIET, "--no-proxy-server"]
            )
            login = {"username": "headrace", "password": self._password}
            yield browser.new_context(http_credentials=login).new_page()


def check_alerts(promtool, folder, samples, expected):
    """Have promtool check that just these alerts fire, if the samples stay for a quarter hour."""

    def series(sample):
        labels = ",".join(f"{name}={json.dumps(value)}" for name, value in sample.labels.items())
        return {"series": f"{sample.name}{{{labels}}}", "values": f"{sample.value}x20"}

    firing = [{"labels": f'{{alertname="Headrace{name}"}}', "value": 1} for name in expected]
    query = 'group by (alertname) (ALERTS{alertstate="firing"})'
    test = {
        "interval": "1m",
        "input_series": [series(s) for s in samples if s.name.startswith("headrace_")],
        "promql_expr_test": [{"expr": query, "eval_time": "15m", "exp_samples": firing}],
    }
    (file := folder / "alerts.json").write_text(
        json.dumps({"rule_files": [str(RULES)], "tests": [test]})
    )
    done = subprocess.run([promtool, "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
