"""Applications that answer one question from two passages, as `fixtures/retrieval/record.py` ran them."""

from tests.turns.captures import FOLDER

BELFRY = "When does the belfry open?", "It opens at ten."
PASSAGES = [
    "The belfry of Ghent is open daily from 10:00 to 18:00, and the last visitors are let in at 17:30.",
    "Children under thirteen climb the belfry free of charge, if an adult comes with them.",
]
CHAINS = {path.stem: path.read_bytes() for path in sorted(FOLDER.with_name("retrieval").glob("*.pb"))}
