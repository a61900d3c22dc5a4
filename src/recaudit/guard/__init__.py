"""The monitor, the switching rule and the guard controller."""
