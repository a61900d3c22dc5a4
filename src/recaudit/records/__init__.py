"""The audit directory, which later stages read."""
