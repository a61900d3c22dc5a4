"""Run batches of environments on an engine, with checkpoints."""
