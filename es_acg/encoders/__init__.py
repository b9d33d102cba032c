"""Image and text encoders, the registry of models, and the pipeline that embeds images."""
