"""Distil audits into a monitor."""
