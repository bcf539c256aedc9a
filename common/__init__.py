"""What both the coordinator and the owners use."""
