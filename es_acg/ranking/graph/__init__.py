"""The Anchor Concept Graph."""
