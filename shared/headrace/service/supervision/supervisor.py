"""Runs the service's parts as processes, restarts those that die, and leaves none behind."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

from headrace.errors import ServiceError

_STOP_SECONDS = 10
_LOCK_SECONDS = 5
_HEALTHY_AFTER_SECONDS = 10
_FAILED_STARTS_MAX = 5
_LOG_BYTES_MAX = 10 << 20


@dataclass(eq=False)
class ChildProcess:
    """One part of the service: its command, and the process that is running it now."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    process: subprocess.Popen[bytes] | None = None
    started: float = 0.0
    failed_starts: int = 0
    log_start: int = 0  # The byte of its log at which the latest process began.

    def runs_as(self, other: "ChildProcess") -> bool:
        return (self.command, self.environment) == (other.command, other.environment)


class Supervisor:
    """The owner of the parts' processes. Each leads a process group, so its children end too."""

    def __init__(self, state_dir: Path | None, report: Callable[[str], None]) -> None:
        """Without a folder, the parts write to this process's own output."""
        self._dir, self._report = state_dir, report
        self._parts: list[ChildProcess] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with _explaining_failure("supervising"), ExitStack() as cleanup:
            if self._dir is not None:
                cleanup.enter_context(_claim_folder(self._dir))
            self._reaper = cleanup.enter_context(
                subprocess.Popen(
                    [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    bufsize=0,
                    start_new_session=True,
                )
            )
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup:
            self.stop(list(self._parts))

    def start(self, part: ChildProcess) -> None:
        part.failed_starts = 0
        self._parts.append(part)
        self._spawn(part)

    def restart_dead_parts(self) -> None:
        for part in self._parts:
            if part.process is None or (status := part.process.poll()) is None:
                continue
            self._end_group(part)
            failed = status > 0 and time.monotonic() - part.started < _HEALTHY_AFTER_SECONDS
            part.failed_starts = part.failed_starts + 1 if failed else 0
            if part.failed_starts >= _FAILED_STARTS_MAX:
                raise ServiceError(
                    f"The {part.name} process cannot start; see {self.log_of(part)}."
                )
            self._report(f"The {part.name} process ended with status {status}; restarting it.")
            self._spawn(part)

    def kill(self, part: ChildProcess) -> None:
        """End a part's processes. Unless it is being stopped, it is then started again."""
        if part.process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(part.process.pid, signal.SIGKILL)

    def stop(self, parts: Sequence[ChildProcess]) -> None:
        """Ask parts to stop, and kill those that do not. Every task can be cut off safely."""
        for part in parts:
            self._parts.remove(part)
            if part.process is not None:
                # The whole group, so that a running task unwinds now instead of being waited for.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(part.process.pid, signal.SIGTERM)
        deadline = time.monotonic() + _STOP_SECONDS
        for part in parts:
            if part.process is not None:
                with suppress(subprocess.TimeoutExpired):
                    part.process.wait(max(0, deadline - time.monotonic()))
                self._end_group(part)

    def log_of(self, part: ChildProcess) -> str:
        return str(_log_of(self._dir, part)) if self._dir else "its output above"

    def output_of(self, part: ChildProcess) -> str:
        """Return what the part's latest process has logged."""
        if self._dir is None:
            return ""
        return _log_of(self._dir, part).read_bytes()[part.log_start :].decode(errors="replace")

    def _spawn(self, part: ChildProcess) -> None:
        with _explaining_failure(part.name), ExitStack() as files:
            marker, log = _open_files(files, self._dir, part) if self._dir else (None, None)
            part.log_start = log.tell() if log else 0
            part.process = subprocess.Popen(
                part.command,
                env={**os.environ, **part.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[marker.fileno()] if marker else [],
                start_new_session=True,
            )
            self._tell_reaper(f"+{part.process.pid}")
            if marker:
                marker.write(str(part.process.pid))
        part.started = time.monotonic()

    def _end_group(self, part: ChildProcess) -> None:
        if part.process is not None:
            self.kill(part)
            part.process.wait()
            self._tell_reaper(f"-{part.process.pid}")
            part.process = None

    def _tell_reaper(self, line: str) -> None:
        if self._reaper.stdin is not None:
            with suppress(BrokenPipeError):
                self._reaper.stdin.write(f"{line}\n".encode())


@contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ServiceError(f"The {name} process cannot start: {error}.") from error


@contextmanager
def _claim_folder(state_dir: Path) -> Iterator[None]:
    try:
        for folder in (state_dir, state_dir / "logs", state_dir / "parts"):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = (state_dir / "lock").open("a")
    except OSError as error:
        raise ServiceError(
            f"Cannot use {state_dir}: {error.strerror}; choose another --state-dir."
        ) from error
    with lock:
        if not _wait_for_lock(lock, seconds=1):
            raise ServiceError(
                f"Another headrace is running in {state_dir}; stop it, or give this one its own "
                "--state-dir."
            )
        _end_orphans(state_dir)
        yield


def _end_orphans(state_dir: Path) -> None:
    """End the parts of an earlier run whose reaper was killed along with it."""
    for marker in (state_dir / "parts").iterdir():
        with marker.open() as lock:
            if not _wait_for_lock(lock, seconds=0):
                with suppress(ValueError, OSError):
                    os.killpg(int(lock.read()), signal.SIGKILL)
                _wait_for_lock(lock, _LOCK_SECONDS)
        marker.unlink()


def _open_files(files: ExitStack, state_dir: Path, part: ChildProcess) -> tuple[IO[str], IO[bytes]]:
    log = _log_of(state_dir, part)
    if log.exists() and log.stat().st_size > _LOG_BYTES_MAX:
        log.replace(log.with_suffix(".old"))
    # The part inherits a lock on the file that names it. While that is held, the number in the
    # file is still the part's, and not some later process's.
    path = state_dir / "parts" / part.name
    path.unlink(missing_ok=True)
    marker = files.enter_context(path.open("w"))
    fcntl.flock(marker, fcntl.LOCK_EX)
    return marker, files.enter_context(log.open("ab"))


def _log_of(state_dir: Path, part: ChildProcess) -> Path:
    return state_dir / "logs" / f"{part.name}.log"


def _wait_for_lock(file: IO[str], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
