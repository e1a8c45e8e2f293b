"""Audit privacy policies with trained taggers, classifiers and readers."""
