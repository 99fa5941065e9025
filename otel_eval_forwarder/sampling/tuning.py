"""Every weight and share that decides which turns are picked. Bounds on memory stand with what they bound."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # Similarity.
    other_path: float = 0.6
    """How alike the same words are on another path."""
    telling_weight: float = 2.0
    """A request that weighs less than this says little, and its context makes up the difference."""

    # k-NN similarity.
    neighbours: int = 10
    neighbours_weight: float = 2.0
    """A turn's neighbours together count for this many of the turn itself."""
    chance_similarity: float = 0.06
    """A neighbour about this alike has half its weight: less is likely to be chance."""
    copy_similarity: float = 0.4
    """A turn more alike than this is the same request with another name or date in it, and no neighbour."""

    # Farthest-first. Bonuses and penalties are distances.
    copies_weight: float = 0.25
    """For each factor of e in a request's copies, its nearness to a pick counts for this much more."""
    near_copy: float = 0.3
    """A turn nearer than this to a recent pick is not worth a place: the baseline gets it."""
    novelty_bonus: float = 3.0
    """The bonus for having only words that no other request has, which marks a new topic."""
    novelty_share: float = 0.45
    path_bonus: float = 2.5
    """The bonus for a tool, failing tool or length that no pick has. It outweighs any wording."""
    path_share: float = 0.4
    outlier_share: float = 0.04
    error_share: float = 0.25
    over_share_penalty: float = 0.8
    """Outliers and tool errors always stand out, so they are held back once they have had their share."""

    # Suspects. Scores are about chances of failing.
    channel_weights: tuple[float, float, float] = (1.0, 0.3, 0.3)
    """How much of a failure the answer's words, the request's words and the tools are expected to explain."""
    numbers_weight: float = 0.05
    """The same for each number, in proportion to the failure rate."""
    ridge: float = 0.5
    half_life: int = 250
    """A verdict counts half once so many newer ones have come."""
    warning_prior: float = 0.05
    """What a standard deviation of a warning adds to a score, until verdicts say otherwise."""
    odd_answer_prior: float = 0.1
    """The same for an odd answer, in proportion to the failure rate."""
    difficulty_prior: float = 0.08
    """The same for a rare or long request and an answer with figures, once there are verdicts."""
    assumed_failures: float = 0.25
    """The failure rate before any verdict."""
    least_lift: float = 0.04
    """A suspect's score is at least this far above the agent's usual one."""
    repeat_discount: float = 0.3
    """What a failure is worth on a request that was judged before, or has the words of another suspect."""
    same_words: float = 0.99
    """This near to a suspect, a turn differs from it only in its IDs and figures."""
    known: int = 6
    """A failure is known when so many of a turn's judged neighbours failed."""
    trickle: int = 2
    """The suspects in a selection that may show known failures."""

    # Spot checks.
    check_share: float = 0.4
    """The most of the suspects' places that spot checks take."""
    check_worth: float = 0.2
    """A suspect that is likelier than this to fail keeps its place from a spot check."""
    crowd: int = 25
    """So many turns of the traffic sample, about 1% of it, show how common a turn's kind is."""
    covers: int = 3
    """So many of the nearest recent picks show how well it has been judged."""
    stale_half_life: int = 40
    """A verdict covers half as much once so many newer ones have come."""

    # Junk.
    misspelt: float = -0.3
    """Real words' spelling scores about 1, and random letters' about -1."""
    boilerplate: float = 0.8
    """A word that this share of the requests has is no evidence for or against junk."""
    least_evidence: int = 20
    """Fewer other requests than this can't show what is boilerplate, or what is unheard of."""
    shared_enough: int = 4
    """So many shared words are no accident, however long the text."""
    meant_copies: int = 3
    """What is sent so many times is meant, however odd it looks."""

    # Forgetting.
    counts_fade: float = 0.7
    """What a window's word counts are worth in the next: a new template is learned within a few."""


TUNING = Tuning()
