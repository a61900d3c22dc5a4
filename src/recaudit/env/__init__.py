"""The environment: one state, one control step, and the parts that compose it."""
