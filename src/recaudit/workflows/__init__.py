"""`run` and `harden`: chain stages, share out a time budget, and resume."""
