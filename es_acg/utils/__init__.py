"""Generic utilities with no knowledge of images or indexes."""
