"""The backends that the service runs on: an engine, or an embedded index."""
