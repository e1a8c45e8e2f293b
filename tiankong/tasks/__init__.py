"""The tasks and their models."""
