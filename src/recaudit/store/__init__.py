"""Run directories, atomic writes, caches and stored keys."""
