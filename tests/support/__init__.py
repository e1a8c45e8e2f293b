"""Factories and helpers that the tests share."""
