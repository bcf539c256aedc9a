"""Validates a user's files and creates the run directory."""
