"""Audits as a terminal summary, CSV and a page."""
