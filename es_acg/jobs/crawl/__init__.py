"""The `crawl` job, which synchronizes an index with web sites."""
