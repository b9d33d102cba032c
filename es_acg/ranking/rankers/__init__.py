"""The `Ranker` interface and its implementations."""
