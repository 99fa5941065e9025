"""The admin port: probes, metrics and pages."""
