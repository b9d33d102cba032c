"""Crawler benchmarks: extraction from real pages, search quality on a crawled site, and throughput."""
