"""Annotation benchmarks: quality, speed, and a reproduction of the paper's experiment."""
