"""What a fleet shares: shortlists, picks, runs, scores and spending, in SQLite or PostgreSQL."""
