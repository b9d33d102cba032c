"""The `annotate` job: it fits a tagger on an index, and writes `predicted_tags` to the documents."""
