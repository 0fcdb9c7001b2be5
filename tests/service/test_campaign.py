"""A short fault campaign, and proof that it can fail."""

import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent.parent


def campaign(*flags):
    command = [sys.executable, "-m", "campaign", *flags]
    return subprocess.run(command, cwd=TESTS, capture_output=True, text=True, timeout=280)


def test_the_cluster_survives_each_kind_of_fault():
    done = campaign("--faults", "20")

    assert done.returncode == 0, done.stderr
    assert "Survived 20 faults." in done.stdout


def test_the_campaign_notices_a_stalled_writer_that_trusts_its_commit():
    done = campaign("--faults", "1", "--only", "stalled", "--without", "anchor")

    assert re.search("AssertionError: .*(is wrong|not applied|receipt lies)", done.stderr)
