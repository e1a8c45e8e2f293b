"""The idiom cloze models."""
