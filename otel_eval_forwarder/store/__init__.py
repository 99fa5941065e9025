"""What lasts: each replica's intake, and the ledger of picks, runs and scores."""
