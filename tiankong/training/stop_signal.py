"""Turning Ctrl-C and SIGTERM into a request to stop, which all ranks honor after the same step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tiankong.runtime.distributed import DistributedContext

POLL_SECONDS = 1.0


class StopSignal:
    def __init__(self, context: DistributedContext) -> None:
        self.context, self.is_requested = context, False
        self._interval = self._remaining_steps = 1
        self._poll_time = time.perf_counter()

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {number: signal.signal(number, self._request_stop) for number in signals}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def should_stop(self) -> bool:
        """Call once per step. The ranks communicate about once a second, at a step that they agreed on before."""
        if self.context.size == 1:
            return self.is_requested
        self._remaining_steps -= 1
        if self._remaining_steps:
            return False
        previous_time, self._poll_time = self._poll_time, time.perf_counter()
        steps_per_poll = int(POLL_SECONDS * self._interval / (self._poll_time - previous_time))
        proposal = 0 if self.is_requested else max(1, min(steps_per_poll, 2 * self._interval))
        self._interval = self._remaining_steps = self.context.reduce_min(proposal)
        return self._interval == 0

    def _request_stop(self, *_: object) -> None:
        self.is_requested = True
