"""A policy directory: its description, scene, observations and actuation."""
