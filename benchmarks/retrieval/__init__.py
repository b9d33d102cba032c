"""Benchmarks of hybrid search over whole collections, beside the searches that a user could build instead."""
