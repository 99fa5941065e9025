"""Loopback stand-ins for Azure's servers, for the demo and the tests. Their scores are not real."""
