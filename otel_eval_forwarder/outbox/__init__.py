"""Moves each pick through its stored states, from chosen to scored."""
