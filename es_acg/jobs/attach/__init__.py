"""The `attach` job, which adds features to the documents of an existing index."""
