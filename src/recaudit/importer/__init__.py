"""`import`: convert a publisher's files into a policy directory."""
