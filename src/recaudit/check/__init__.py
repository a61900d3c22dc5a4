"""`check`: test a policy's wiring, without pushes."""
