"""Passes every export on to another OTLP back end."""
