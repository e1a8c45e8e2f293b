"""Passages and dictionaries for idiom cloze."""
