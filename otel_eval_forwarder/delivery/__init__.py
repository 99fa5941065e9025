"""Sends telemetry on, to Application Insights and to the relay's back end."""
