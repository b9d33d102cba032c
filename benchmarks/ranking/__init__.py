"""Benchmarks of ranking quality and latency. docs/ranking.md has the results."""
