"""RPCs to the owners."""
