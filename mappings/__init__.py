"""Engine mappings and language settings, as JSON."""
