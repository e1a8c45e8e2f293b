import pytest

from tiankong.config.settings import LabelSettings


@pytest.mark.parametrize(("steps_per_epoch", "expected"), [(1, 10), (110, 6), (120, 5), (5000, 3)])
def test_default_epoch_count_reaches_min_steps_within_range(steps_per_epoch, expected):
    assert LabelSettings().get_epoch_count(steps_per_epoch) == expected


def test_explicit_epoch_count_is_not_clamped():
    assert LabelSettings(num_train_epochs=0.5).get_epoch_count(1) == 0.5
