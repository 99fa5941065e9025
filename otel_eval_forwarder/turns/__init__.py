"""Reads a trace into one normal form and gives it an outcome. No I/O."""
