"""Distillation of the short tower from the full text tower."""
