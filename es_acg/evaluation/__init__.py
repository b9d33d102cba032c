"""Evaluation of rankers and tagging methods."""
