"""Runs cases against a candidate agent, and pairs the new verdicts with the recorded ones."""
