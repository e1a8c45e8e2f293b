"""`StopSignal` with a mock clock. test_ranks.py has the case for two real ranks."""

import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tiankong.runtime.distributed import DistributedContext
from tiankong.training.stop_signal import StopSignal


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_one_process_at_next_step_and_handler_is_restored(signal_number):
    stop_signal, previous_handler = StopSignal(DistributedContext()), signal.getsignal(signal_number)
    with stop_signal.install_handlers():
        assert not stop_signal.should_stop()
        signal.raise_signal(signal_number)
        assert stop_signal.should_stop()
    assert signal.getsignal(signal_number) is previous_handler


def test_no_handler_is_installed_outside_main_thread():
    def get_installed_handler():
        with StopSignal(DistributedContext()).install_handlers():
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_installed_handler).result() is signal.getsignal(signal.SIGTERM)


@pytest.mark.parametrize(("step_seconds", "expected_interval"), [(1 / 256, 256), (1 / 8, 8), (4, 1)])
def test_ranks_poll_once_per_second(step_seconds, expected_interval):
    context, poll_steps = mock.Mock(size=2, **{"reduce_min.side_effect": int}), []
    with mock.patch("tiankong.training.stop_signal.time") as clock:
        clock.perf_counter.return_value = 0.0
        stop_signal = StopSignal(context)
        for step in range(1000):
            clock.perf_counter.return_value += step_seconds
            assert not stop_signal.should_stop()
            if context.reduce_min.call_count > len(poll_steps):
                poll_steps.append(step)
    assert poll_steps[0] == 0
    assert poll_steps[-1] - poll_steps[-2] == expected_interval
