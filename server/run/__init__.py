"""What a run stores: its directory, manifest, settings, image sets and state."""
