"""Short fault campaigns, and proof that they can fail."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest

from campaign.needs import lacking

TESTS = Path(__file__).parent.parent
# The campaign limits each of its waits. On busy cores, a sound one takes twice its ten minutes.
SECONDS_MAX = 1700
pytestmark = [pytest.mark.slow, pytest.mark.timeout(SECONDS_MAX + 100)]


@pytest.fixture
def campaign(released):
    if missing := lacking():
        pytest.skip(f"needs {', '.join(missing)}.")

    def run(flags):
        command = [sys.executable, "-m", "campaign", *shlex.split(flags)]
        with subprocess.Popen(command, cwd=TESTS, stdout=PIPE, stderr=STDOUT, text=True) as process:
            try:
                return process.communicate(timeout=SECONDS_MAX)[0], process.returncode
            except subprocess.TimeoutExpired:
                process.terminate()  # It then clears up, and its output says what it waited for.
            return process.communicate()[0], process.returncode

    return run


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("--storage s3", 49),
        ("--storage disk --only 'lake|sync|month' --tables totals shop.public.accounts", 6),
    ],
)
def test_the_cluster_survives_each_kind_of_fault(campaign, flags, count):
    output, status = campaign(f"--faults 1 {flags}")

    assert (status, f"Survived {count} faults." in output) == (0, True), output


@pytest.mark.parametrize(
    ("safeguard", "flags", "verdict"),
    [
        (
            "anchor",
            "--only stalled --faults 3 --tables",
            "forked|receipt|lacks|is wrong|from a backup",
        ),
        ("fsync", "--only 'lake and' --faults 2 --tables", "deltalake cannot read"),
        ("checksum", "--only zero --faults 3 --tables large", "twice|is wrong|two rows for one"),
        (
            "late-acknowledgement",
            "--only 'kill beat' --faults 1 --tables shop.public.accounts",
            "slot was ahead",
        ),
    ],
)
def test_the_campaign_notices_a_missing_safeguard(campaign, safeguard, flags, verdict):
    output, status = campaign(f"--storage disk --without {safeguard} {flags}")

    assert status == 1, output
    assert re.search(
        f"^(AssertionError|headrace.errors.CorruptTable).*({verdict})", output, re.M
    ), output
