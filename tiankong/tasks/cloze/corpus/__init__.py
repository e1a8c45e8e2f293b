"""Mining blanks from raw text."""
