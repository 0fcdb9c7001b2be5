"""The released Headrace, installed from the git history and run in processes of its own."""

import io
import os
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import pytest

COMMIT = "92bab68"
PACKAGES = ["shared", "workers", "scheduler"]


class Released:
    def __init__(self, folder):
        checkout = Path(__file__).parents[2]
        try:
            archive = subprocess.check_output(
                ["git", "archive", COMMIT, *PACKAGES], cwd=checkout, stderr=subprocess.DEVNULL
            )
        except (OSError, subprocess.CalledProcessError):
            pytest.skip(f"needs git, and commit {COMMIT} in the checkout's history")
        with tarfile.open(fileobj=io.BytesIO(archive)) as packages:
            packages.extractall(folder, filter="data")
        self.python_path = os.pathsep.join(str(folder / name) for name in PACKAGES)
        assert self.run("print(headrace.__file__)").startswith(str(folder))

    def run(self, program, *arguments):
        """Run Python that has `headrace`, `Table` and `sys` imported, and return what it prints."""
        with self.start(program, *arguments) as process:
            printed, _ = process.communicate(timeout=200)
        assert process.returncode == 0
        return printed.strip()

    def start(self, program, *arguments):
        """As `run`, but return the process, with pipes to talk to it by."""
        source = "import sys, headrace\nfrom headrace import Table\n" + textwrap.dedent(program)
        return subprocess.Popen(
            [sys.executable, "-u", "-c", source, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": self.python_path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
