"""The steps of a run. Each takes the inputs that it needs and returns a typed result."""
