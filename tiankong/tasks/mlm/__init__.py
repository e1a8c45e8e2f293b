"""Further pretraining on a domain's raw text."""
