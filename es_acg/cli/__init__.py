"""The `es-acg` command line."""
