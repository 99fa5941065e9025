"""Wires the stages together and runs them as `serve`."""
