"""The tag prediction methods."""
