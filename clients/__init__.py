"""The owner side of a federation: serves and refines a private source model."""
