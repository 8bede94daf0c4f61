"""A run's state, and the folder that keeps it."""
