"""Version 1 of the stored and exchanged records."""
