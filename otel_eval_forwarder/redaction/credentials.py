"""Finds keys and tokens by their format, and passwords by what they are called."""

import re
from collections.abc import Iterator

from detect_secrets.plugins.aws import AWSKeyDetector
from detect_secrets.plugins.github_token import GitHubTokenDetector
from detect_secrets.plugins.gitlab_token import GitLabTokenDetector
from detect_secrets.plugins.mailchimp import MailchimpDetector
from detect_secrets.plugins.pypi_token import PypiTokenDetector
from detect_secrets.plugins.sendgrid import SendGridDetector
from detect_secrets.plugins.slack import SlackDetector
from detect_secrets.plugins.square_oauth import SquareOAuthDetector
from detect_secrets.plugins.stripe import StripeDetector
from detect_secrets.plugins.telegram_token import TelegramBotTokenDetector
from detect_secrets.plugins.twilio import TwilioKeyDetector

from otel_eval_forwarder.redaction.detector import Detector, Match, compile_re2, matches_of

# The library's other patterns match only a key's start, or need the line of code around it.
_KNOWN = (
    AWSKeyDetector.denylist[0],
    *GitHubTokenDetector.denylist,
    *GitLabTokenDetector.denylist,
    *MailchimpDetector.denylist,
    *PypiTokenDetector.denylist,
    *SendGridDetector.denylist,
    *SlackDetector.denylist,
    *SquareOAuthDetector.denylist,
    *StripeDetector.denylist,
    *TelegramBotTokenDetector.denylist,
    *TwilioKeyDetector.denylist,
)
_KEYS = (
    # RE2 has no look-ahead, and counts no further than 1,000. A key is taken to its end anyway.
    *(re.sub(r"\(\?!\\w\)|(?<=,)\d{4}(?=\})", "", known.pattern) for known in _KNOWN),
    r"sk-(?:(?:proj|ant|svcacct|admin|or|lf)-[\w-]{16}|[\w-]*[A-Za-z0-9]{20})",  # OpenAI, and those like it.
    r"(?:github_pat|[rs]k_test|whsec|lsv2_[a-z]{2})_\w{20}",
    r"(?:hf|gsk|npm)_[A-Za-z0-9]{30}",
    r"AIza[\w-]{35}|ya29\.[\w-]{20}",  # Google.
    r"[A-Za-z0-9]{52}JQQJ99[A-Za-z0-9]{26}|[\w~.-]{3}\dQ~[\w~.-]{31}",  # Azure AI, and Microsoft Entra.
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.",  # A JSON Web Token.
)
_IN_CONTEXT = (
    r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----"
    r"(?:(?:[\w\s+/=:,.]|-\w)*-----END [A-Z0-9 ]+-----|[\w\s+/=]*)",
    r"://[^\s:/@\"']*:(?P<value>[^\s/@\"']+)@",
    r"(?:[Bb]earer|BEARER) +(?P<value>[\w.~+/-]{16,}=*)",
    r"[?&]sig=(?P<value>[\w+/=]{20,})",  # An Azure shared access signature.
)

_NAMES = (
    r"pass(?:word|wd|phrase|code)|pwd|secret|authorization|cookie"
    r"|(?:api|access|account|secret|private|subscription)[ _.-]?key"
    r"|(?:api|access|auth|bearer|refresh|session)[ _.-]?token"
)
_SECRET_KEY = re.compile(rf"(?:{_NAMES})$")
_ASSIGNED = re.compile(
    rf"(?:(?P<name>{_NAMES}|パスワード)|token)[\"']? ?(?P<link>[:=]| is:? |は) *+(?:(?:basic|bearer) )?"
    r"(?:(?P<quote>[\"'])(?P<quoted>[^\s\"',:\]}][^\"'\n]{0,999})(?P=quote)"
    r"|(?P<bare>[!#-%(-+\--:=?-Z^-z|~]{4,999}(?<![.:?)])))",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"(?=.*\d)[\w.~+/=-]{16,}")  # A bare `token` is more often a piece of a word.


def _by_name(text: str, key: str) -> Iterator[Match]:
    if text.strip() and (_SECRET_KEY.search(key) or (key.endswith("token") and _TOKEN.fullmatch(text))):
        yield 0, len(text), text
    for match in _ASSIGNED.finditer(text):
        group = "quoted" if match["quote"] else "bare"
        value = match[group]
        # In "my password is wrong", what follows is a word.
        is_no_word = match["quote"] or match["link"] == "=" or re.search(r"[\d@#$%*_+=]|[a-z][A-Z]", value)
        if is_no_word if match["name"] else _TOKEN.fullmatch(value):
            yield *match.span(group), value


def _by_format(pattern: str) -> Detector:
    regex = compile_re2(pattern)
    # Long counts would make the automaton too large to keep.
    sign = re.sub(r"\{\d{2,}(?:,\d*)?\}", "{6,}", pattern.removeprefix(r"\b").partition("-----(")[0])
    return Detector("secret", sign, lambda text, key: matches_of(regex, text, "secret"))


def _as_bytes(word: str) -> str:
    return "".join(rf"\x{byte:02x}" for byte in word.encode()) + "|" + ascii(word)[1:-1].replace("\\", r"\\+")


# 0x12 ends an attribute's key.
_NAME_SIGN = (
    rf"(?i:{_NAMES}|token)(?:\\*[\"']? ?[:=]| (?i:is)|[\x12\xe3]|\\+u306[fF])"
    rf"|(?i:{_as_bytes('パスワード')})"
)
SECRETS = (
    Detector("secret", _NAME_SIGN, _by_name),
    *map(_by_format, (rf"\b(?:{'|'.join(_KEYS)})[\w-]*", *_IN_CONTEXT)),
)
