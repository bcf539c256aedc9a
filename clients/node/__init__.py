"""The processes and the directory of an owner's node."""
