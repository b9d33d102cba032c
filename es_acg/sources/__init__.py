"""Readers that turn a directory, a JSON Lines file or a CSV file into documents."""
