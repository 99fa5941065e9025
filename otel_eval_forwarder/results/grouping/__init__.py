"""Finds the kinds of request that fail. It does no I/O: `serve` and `sample` give it the same values."""
