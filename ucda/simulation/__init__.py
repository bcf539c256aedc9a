"""A federation inside one process."""
