"""Settings that are both Python arguments and command-line flags."""
