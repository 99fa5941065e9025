"""Erasures, which every replica must carry out."""
