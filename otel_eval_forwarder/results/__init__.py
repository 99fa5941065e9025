"""Reads the ledger back: pass rates, explanations and data sets."""
