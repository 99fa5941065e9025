"""Stores exports, assembles traces, settles their turns and holds the pools."""
