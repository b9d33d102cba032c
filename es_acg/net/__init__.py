"""The HTTP client for untrusted URLs."""

# The product token in the User-Agent header, by which robots.txt and robots directives refer to this crawler.
ROBOT_NAME = "es-acg"
