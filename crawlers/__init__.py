"""The web crawler, which turns start URLs into images and their text, and the MediaWiki client."""
