"""From shortlists to picks: the merge, every rule about the budget, and the offline drivers."""
