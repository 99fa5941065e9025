"""What an answer can be checked against: passages, tool results, and facts in the instructions or requests.

Nothing marks the passages that an application pastes into its instructions, so instructions count as a
whole, unless they only give orders. In doubt a text counts, since the agent did see it.
"""

import re
from collections.abc import Iterable

from otel_eval_forwarder.turns.messages import Turn, results_in
from otel_eval_forwarder.turns.user_request import MATERIAL_IN_OTHER_LANGUAGES
from otel_eval_forwarder.turns.values import as_text

SEPARATOR = "\n\n---\n\n"
"""Stands between the texts of a context."""

_SENTENCE_END = re.compile(r"(?<=[.!?:])\s+|[\n。]")
_ENGLISH_ORDERS = (
    r"you(?: are|'re| help| answer| should| must| will)|your (?:name|job|task|role)|act as|be|answer|reply"
    r"|respond|use|help|assist|keep|say|write|explain|think|always|never|only|do not|don't|please"
)
# "You are a" and "Answer", in other languages.
_OTHER_ORDERS = (
    r"(?:du bist|sie sind) eine?|(?:tu es|vous êtes) une?|(?:eres|sei) una?|você é uma?"
    r"|antworte|réponds|respond[ae]|rispondi"
)
_ORDER = re.compile(rf"(?:(?:{_ENGLISH_ORDERS}|{_OTHER_ORDERS})\b|あなたは|你是)\D*$", re.IGNORECASE)
_MATERIAL = "context|passages?|documents?|sources|excerpts?|notes|facts|faq|information"
# A line that announces passages. What follows it counts even if it reads like an order, as a rule may.
_ANNOUNCEMENT = re.compile(
    rf"(?:\b(?:these|this|following) (?:\w+ )?(?:{_MATERIAL})\b[^\n]{{0,99}}\n"
    rf"|\b(?:{_MATERIAL})(?: below[^\n]{{0,99}}\n|\W{{0,2}}[:>]))"
    r"\W{0,20}\w",
    re.IGNORECASE,
)
_LONGEST_ORDER = 160  # Characters. A longer sentence says more than how to behave.
# The label or tag with which a prompt's template sets its passages, or its question, apart.
_TEMPLATE = re.compile(
    r"(?:^\W{0,4}|<|\. )(?:context(?: information)?|passages?|documents?|sources?|excerpts?|notes|question"
    rf"|query|{MATERIAL_IN_OTHER_LANGUAGES})\W{{0,2}}(?:[:\uff1a>]|$)"
    r"|\n[^\w\n]{0,4}\w{1,20} ?[:\uff1a][^\n]+[?\uff1f]$",  # A labelled question below, in any language.
    re.IGNORECASE | re.MULTILINE,
)
_PASTED_REQUEST = 600  # Characters. A longer request brings material of its own.


def states_facts(text: str) -> bool:
    """Whether a text has more than orders, questions and labels, as `You are a guide. Be brief.` has not."""
    sentences = (sentence.strip() for sentence in _SENTENCE_END.split(text))
    return _ANNOUNCEMENT.search(text) is not None or any(
        len(sentence) > _LONGEST_ORDER or not (sentence.endswith((":", "?")) or _ORDER.match(sentence))
        for sentence in sentences
        if any(map(str.isalnum, sentence))
    )


def brings_material(request: str) -> bool:
    """Whether a request has passages inside it, from a template or pasted by the user."""
    return len(request) > _PASTED_REQUEST or (_TEMPLATE.search(request) is not None and states_facts(request))


def not_in(whole: str, texts: Iterable[str]) -> list[str]:
    """The texts that `whole` does not quote."""
    return [text for text in texts if text not in whole]


def context_of(turn: Turn) -> str:
    """The `context` of groundedness. Empty if the answer had nothing to rest on."""
    quoting = [turn.instructions] if states_facts(turn.instructions) else []
    said = [*(message.text for message in turn.history if message.role == "user"), turn.user_text]
    quoting += filter(brings_material, said)
    results = [as_text(result.response).strip() for result in results_in(turn.messages)]
    texts = [*quoting, *not_in("\n".join(quoting), turn.passages), *results]
    return SEPARATOR.join(dict.fromkeys(filter(None, texts)))
