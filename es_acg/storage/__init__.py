"""Documents, features and metadata, on an engine or in SQLite. Only this package knows the stored keys and queries."""
