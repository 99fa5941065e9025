"""The only wiring: where the clock, the stores and the clients meet."""
