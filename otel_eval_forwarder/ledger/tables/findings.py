"""Findings, reviews and alerts."""
