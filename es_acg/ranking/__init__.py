"""The ranking algorithms: arrays in, arrays out. `scoring.rank_candidates` is the entry point."""
