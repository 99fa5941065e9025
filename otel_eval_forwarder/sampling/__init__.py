"""Bounded pools, the random baseline and MinHash farthest-first. No I/O."""
