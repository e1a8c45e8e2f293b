"""Run directories, saved models and their identity."""
