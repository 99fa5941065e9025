"""Reads a trace into turns of one normal form, and gives each an outcome. No I/O."""
