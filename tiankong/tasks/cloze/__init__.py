"""Idiom cloze."""
