"""Examples, tokenization, sampling and batching."""
