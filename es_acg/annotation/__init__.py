"""Tag prediction by random walks over a graph of images and words. It takes and returns arrays, and does no I/O."""
