"""Loading and decoding images, and reading their metadata."""
