"""Passes every export on to another OTLP back end, through a bounded queue on disk."""
