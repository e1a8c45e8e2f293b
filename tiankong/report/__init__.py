"""Compare runs, using only their directories. Imports no torch."""
