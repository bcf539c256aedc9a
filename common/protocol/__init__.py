"""The messages between the coordinator and the owners."""
