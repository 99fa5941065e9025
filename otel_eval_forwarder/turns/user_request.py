"""Tells the user's request from what else stands under the role `user`.

Frameworks put retrieved passages, reminders, approvals and a tool's pictures there. A message that merely
looks like one of these is passed over only if the user has another that is still unanswered.
"""

import re
from collections.abc import Sequence

from otel_eval_forwarder.turns.messages import WITHHELD, Message, Part, Text, calls_in

_HARNESS = r"[\w-]{0,30}?(?:reminder|notification|system[_-]|environment|ide_|additional_data)[\w-]{0,30}"
_REMINDER = re.compile(rf"<({_HARNESS})(?: [^<>]{{0,200}})?>", re.IGNORECASE)
MATERIAL_IN_OTHER_LANGUAGES = (
    r"\b(?:[ck]ontexto?|contexte|contesto|do[ck]ument\w*|quellen?|fuentes?|fontes?|extraits?|контекст|документы)\b"
    r"|コンテキスト|検索結果|参考|上下文|检索|참고|검색 결과"
)
"""Words for context, documents and search results."""
_SUPPLIED = re.compile(
    r"\b(?:context|passages?|documents?|docs|sources?|excerpts?|snippets?|chunks?|references?|retrieved"
    r"|relevant|additional info\w*|results?|knowledge|background|memory|memories|reminder|remember"
    r"|note|observation|system|instructions?|tool (?:output|response)|current (?:date|time))\b"
    rf"|{MATERIAL_IN_OTHER_LANGUAGES}",
    re.IGNORECASE,
)
# How a harness speaks of the turn, and a user doesn't.
_ABOUT_THE_TURN = re.compile(
    r"\bto the user\b|\bthe user's (?:question|request|query|message)|\b(?:question|request) above"
    r"|\byour final answer|\btool(?:'s)? (?:output|result)|^system (?:note|notice|message)"
    r"|^use the following",
    re.IGNORECASE,
)
_QUESTION_MARKS, _COLONS = ("?", "\uff1f", "\u061f"), (":", "\uff1a")
_ASKED = re.compile(r"query|question|task|request|message|prompt|input", re.IGNORECASE)
_MARKUP = re.compile(r"#+ |<[a-zA-Z]|\[\w|[-=*]{2}")
_LABEL = re.compile(r"(?:[^\n.?!:\uff1a]|\.\w){1,60}[:\uff1a]")
_FIRST_LINE = 200  # Characters.


def request_index(messages: Sequence[Message]) -> int:
    """Where the user's last own message stands, or -1."""
    doubtful = generated = -1
    for index in range(len(messages) - 1, -1, -1):
        message = messages[index]
        if message.role != "user":
            if doubtful >= 0 and message.is_reply and not calls_in([message]):
                break
            continue
        before = messages[index - 1].role if index else ""
        if _is_generated(message, before):
            generated = max(generated, index if message.text else -1)
        elif not message.text and WITHHELD not in message.parts:  # A picture belongs to the text before it.
            doubtful = max(doubtful, index)
        elif (
            _looks_added(message.text, before)
            if before in ("user", "tool", "context", "passage")
            else doubtful >= 0 and looks_supplied(message.text)
        ):
            doubtful = doubtful if doubtful >= 0 and messages[doubtful].text else index
        else:
            return index
    return doubtful if doubtful >= 0 else generated


def own_words(request: Message) -> tuple[Message, list[str]]:
    """Splits a request into the user's own words, and the reminders and passages in the same message."""
    if len(request.parts) == 1 and "</" not in request.text:
        return request, []
    parts: list[Part] = []
    supplied: list[str] = []
    for part in request.parts:
        if type(part) is not Text:
            parts.append(part)
        elif len(request.parts) > 1 and looks_supplied(part.content.strip()):
            supplied.append(part.content)
        else:
            rest, reminders = _without_reminders(part.content)
            parts.append(Text(rest))
            supplied += reminders
    own = Message.of(request.role, parts)
    return (own, supplied) if supplied and own.text else (request, [])


def is_reminder(text: str) -> bool:
    return _REMINDER.match(text) is not None


def _is_generated(message: Message, before: str) -> bool:
    """Whether a message is surely not the user's: a reminder, an approval, or a tool's picture."""
    text = message.text
    if not text and WITHHELD not in message.parts and not message.has_media:
        return not all(type(part) is Text for part in message.parts)
    if text.startswith("<"):
        return not _without_reminders(text)[0].strip()
    return before == "tool" and message.has_media


def _without_reminders(text: str) -> tuple[str, list[str]]:
    kept, reminders, start = [], [], 0
    while (tag := _REMINDER.search(text, start)) and (end := text.find(f"</{tag[1]}>", tag.end())) >= 0:
        kept.append(text[start : tag.start()])
        start = end + len(tag[1]) + len("</>")
        reminders.append(text[tag.start() : start])
    return "".join(kept) + text[start:], reminders


def _looks_added(text: str, before: str) -> bool:
    """Whether a message beside an unanswered one was added to it. Its form counts, in any language."""
    heading, _, body = text.partition("\n")
    if before == "tool":
        has_form = heading.endswith(_COLONS) and not body  # A caption, whose picture wasn't recorded.
    else:
        has_form = heading.rstrip().endswith(_COLONS) and len(body) > len(heading)
    is_told = has_form or _ABOUT_THE_TURN.search(text[: 2 * _FIRST_LINE]) is not None
    return looks_supplied(text) or (is_told and not text.endswith(_QUESTION_MARKS))


def looks_supplied(text: str) -> bool:
    """Whether a text opens as inserted material does: with markup, or a heading that names such material."""
    first, _, rest = text[: _FIRST_LINE + 1].partition("\n")
    if _MARKUP.match(first) and ((_SUPPLIED.search(first) and rest) or not text.endswith(_QUESTION_MARKS)):
        return not _ASKED.search(first[:30])
    if text.endswith(_QUESTION_MARKS):
        return False
    heading = first if rest else label[0] if (label := _LABEL.match(first)) else ""
    return "?" not in heading and _SUPPLIED.search(heading) is not None
