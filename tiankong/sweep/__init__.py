"""Running a training command over a grid of flags."""
