"""The examples, the rank and the learning rate of each step."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiankong.core.stage import Stage
from tiankong.data.batching import select_rank_indices
from tiankong.training.schedule import Schedule


@given(example_count=st.integers(1, 50), batch_size=st.integers(1, 20), epoch=st.integers(0, 3))
def test_epoch_contains_each_example_once(example_count, batch_size, epoch):
    steps_per_epoch = math.ceil(example_count / batch_size)
    stages = [Stage(range(8), 2, epochs=1), Stage(range(example_count), batch_size, epochs=4)]
    schedule, first_step = Schedule(stages, 0.1, seed=42), 4 + epoch * steps_per_epoch
    examples = [example for step in range(steps_per_epoch) for example in schedule.get_examples(first_step + step)]
    assert sorted(examples) == list(range(example_count))


@pytest.mark.parametrize("example_count", [1, 5, 64, 1025])
def test_large_epoch_is_a_permutation(monkeypatch, example_count):
    monkeypatch.setattr("tiankong.training.schedule.MAX_SHUFFLED_EXAMPLES", 0)
    schedule = Schedule([Stage(range(example_count), 100, epochs=1)], 0.1, seed=42)
    examples = [example for step in range(schedule.step_count) for example in schedule.get_examples(step)]
    assert sorted(examples) == list(range(example_count))


def test_huge_epoch_is_shuffled_without_an_array():
    stage = Stage(range(10**12), 1000, epochs=2)
    batches = [Schedule([stage], 0.1, seed).get_examples(step) for seed in (1, 2) for step in (0, 1, 10**9)]
    assert len({example for batch in batches for example in batch}) == 6000
    assert np.histogram(batches[0], 5, (0, 10**12))[0] == pytest.approx([200] * 5, abs=45)


def test_legacy_run_keeps_its_order_at_any_size(monkeypatch):
    monkeypatch.setattr("tiankong.training.schedule.MAX_SHUFFLED_EXAMPLES", 0)
    schedule = Schedule([Stage(range(30), 30, epochs=1)], 0.1, seed=42, is_legacy=True)
    assert schedule.get_examples(0) == np.random.default_rng([42, 0]).permutation(30).tolist()


def test_order_depends_on_epoch_and_seed():
    schedules = [Schedule([Stage(range(30), 30, epochs=2)], 0.1, seed) for seed in (1, 2)]
    assert len({tuple(schedule.get_examples(step)) for step in (0, 1) for schedule in schedules}) == 4


@given(sizes=st.lists(st.integers(1, 500), min_size=1, max_size=30), world_size=st.integers(1, 8))
def test_step_is_balanced_across_ranks(sizes, world_size):
    partitions = [select_rank_indices(sizes, rank, world_size) for rank in range(world_size)]
    assert sorted(index for indices in partitions for index in indices) == list(range(len(sizes)))
    loads = [sum(sizes[index] for index in indices) for indices in partitions]
    assert max(loads) - min(loads) <= max(sizes)


def test_work_fraction_is_weighted_by_text_length():
    short, long = ([SimpleNamespace(text="字" * length)] * 4 for length in (9, 29))
    schedule = Schedule([Stage(short, 2, epochs=1), Stage(long, 2, epochs=1)], 0.1, seed=0)
    assert [8 * schedule.get_work_fraction(step_count) for step_count in range(5)] == [0, 1, 2, 5, 8]


def test_each_stage_warms_up_then_decays_linearly():
    stages = [Stage(range(3), 1, epochs=1, learning_rate_multiplier=2), Stage(range(3), 1, epochs=2)]
    schedule = Schedule(stages, 1 / 3, seed=0)
    multipliers = list(map(schedule.get_learning_rate_multiplier, range(schedule.step_count)))
    assert multipliers == [2, 2, 1, 0.5, 1, 1, 0.75, 0.5, 0.25]
