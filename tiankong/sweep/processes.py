"""Child processes that receive the sweep's stop signals and never outlive it."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from subprocess import DEVNULL, PIPE, Popen

# Leads a command's process group, and kills the group when its stdin closes, which a SIGKILL of the sweep also causes.
WATCHDOG_COMMAND = ("sh", "-c", "trap '' TERM; read -r line; kill -s KILL 0")
STDERR_DESCRIPTOR = 2


class ProcessRunner:
    """Runs commands from any number of threads."""

    def __init__(self) -> None:
        self.is_stop_requested = False
        self._group_ids: set[int] = set()
        self._lock = threading.RLock()  # a second signal can interrupt the handler

    @contextmanager
    def forward_stop_signals(self) -> Iterator[None]:
        """Turn SIGINT and SIGTERM into a SIGTERM for each active command, and start no further command."""
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, self._request_stop))
            yield

    def run_command(self, command: Sequence[str], variables: Mapping[str, str], prefix: str) -> str | None:
        """Run `command` with its output on stderr, after `prefix`. Return the cause of its failure, or None."""
        with Popen(WATCHDOG_COMMAND, stdin=PIPE, process_group=0) as watchdog:
            with self._lock:
                if self.is_stop_requested:
                    return "not started"
                process = Popen(
                    command,
                    env={**os.environ, **variables},
                    stdin=DEVNULL,
                    stdout=STDERR_DESCRIPTOR,
                    stderr=PIPE,
                    errors="replace",
                    process_group=watchdog.pid,
                )
                self._group_ids.add(watchdog.pid)
            last_line = ""
            try:
                # The pipe stays open until all descendants exit, so one that is saving a checkpoint isn't killed.
                for line in filter(None, map(str.rstrip, process.stderr or ())):
                    sys.stderr.write(f"{prefix}{line}\n")
                    last_line = line
                process.communicate()
            finally:
                with self._lock:
                    self._group_ids.remove(watchdog.pid)
        if process.returncode < 0:
            return f"killed by signal {-process.returncode}"
        return (
            (last_line.removeprefix("error: ") or f"exit status {process.returncode}") if process.returncode else None
        )

    def _request_stop(self, *_: object) -> None:
        with self._lock:
            self.is_stop_requested = True
            for group_id in self._group_ids:
                os.killpg(group_id, signal.SIGTERM)
