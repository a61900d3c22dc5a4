"""Physics engines: step a batch of states and flag those that diverge."""
