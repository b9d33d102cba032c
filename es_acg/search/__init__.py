"""The online search path. Every interface calls `pipeline.SearchPipeline`."""
