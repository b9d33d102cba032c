"""Extraction of images, text and links from pages and sitemaps."""
