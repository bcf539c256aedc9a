"""The coordinator's side of a deployment: the federation directory and the Flower services."""
