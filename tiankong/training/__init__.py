"""The training loop and the training step."""
