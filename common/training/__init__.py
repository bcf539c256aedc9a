"""The one training loop, with its losses and datasets."""
