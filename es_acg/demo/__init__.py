"""`es-acg demo`."""
