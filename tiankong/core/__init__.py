"""The interfaces between tasks, models and the trainer."""
