"""The whole job on one machine, with no account."""
