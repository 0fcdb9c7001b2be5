"""A short fault campaign, and proof that it can fail."""

import re
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE, STDOUT

TESTS = Path(__file__).parent.parent


def campaign(*flags):
    command = [sys.executable, "-m", "campaign", *flags]
    with subprocess.Popen(command, cwd=TESTS, stdout=PIPE, stderr=STDOUT, text=True) as process:
        try:
            return process.communicate(timeout=270)[0], process.returncode
        finally:
            process.send_signal(signal.SIGINT)  # It then stops its cluster.


def test_the_cluster_survives_each_kind_of_fault():
    output, status = campaign("--faults", "1")

    assert (status, "Survived 21 faults." in output) == (0, True), output


def test_the_campaign_notices_a_stalled_writer_that_trusts_its_commit():
    output, status = campaign("--faults", "1", "--only", "stalled", "--without", "anchor")

    assert (status, "1  resume a stalled writer" in output) == (1, True), output
    assert re.search("^(AssertionError|headrace.errors.CorruptTable)", output, re.MULTILINE), output
