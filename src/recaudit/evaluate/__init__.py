"""Matched episodes: guards against their baselines and controls."""
