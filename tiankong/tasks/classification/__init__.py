"""Single-label and multi-label classification."""
