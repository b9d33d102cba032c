"""The Elasticsearch-compatible routes."""
