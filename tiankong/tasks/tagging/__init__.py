"""Tagging spans of characters."""
