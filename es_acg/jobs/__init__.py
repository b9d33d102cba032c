"""Batch jobs that read and write an index."""
