"""Finds secrets: keys and tokens by their format, and any secret by its label or its place in a command.

A label alone is not enough, since `{"authorization": "approved"}` is a fact that a judge needs. Each label
has a `_Strength`, which says how much its value must look like a secret.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache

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

from otel_eval_forwarder.redaction.detector import Detector, Match, compile_re2, matches_of, sign_of
from otel_eval_forwarder.redaction.labels import MAX_LABEL, NEUTRAL, nested_label, words
from otel_eval_forwarder.redaction.placeholders import BLANK

_Range = tuple[int, int]

# Formats

# The library's other patterns match only a key's start, or need the line of code around it.
_LIBRARY_FORMATS = (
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
    *TwilioKeyDetector.denylist[1:],  # Its first pattern is for an account's ID.
)
_KEY_FORMATS = (
    # RE2 has no look-ahead, and counts no further than 1,000. A key is taken to its end anyway.
    *(re.sub(r"\(\?!\\w\)|(?<=,)\d{4}(?=\})", "", known.pattern) for known in _LIBRARY_FORMATS),
    r"sk-(?:(?:proj|ant|svcacct|admin|or|lf)-[\w-]{16}|[\w-]*[A-Za-z0-9]{20})",  # OpenAI, and those like it.
    r"(?:github_pat|[rs]k_test|whsec|lsv2_[a-z]{2})_\w{20}",
    r"(?:hf|gsk|npm)_[A-Za-z0-9]{30}",
    r"AIza[\w-]{35}|ya29\.[\w-]{20}",  # Google.
    r"[A-Za-z0-9]{52}JQQJ99[A-Za-z0-9]{26}|[\w~.-]{3}\dQ~[\w~.-]{31}",  # Azure AI, and Microsoft Entra.
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.",  # A JSON Web Token.
)
_FORMATS = (
    rf"\b(?:{'|'.join(_KEY_FORMATS)})[\w-]*",
    r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----"
    r"(?:(?:[\w\s+/=:,.]|-\w)*-----END [A-Z0-9 ]+-----|[\w\s+/=]*)",
    r"[?&]sig=(?P<value>[\w+/=]{20,})",  # An Azure shared access signature.
)


def _format_detector(pattern: str) -> Detector:
    regex = compile_re2(pattern)
    # Long counts would make the automaton too large to keep.
    sign = re.sub(r"\{\d{2,}(?:,\d*)?\}", "{6,}", pattern.removeprefix(r"\b").partition("-----(")[0])
    return Detector("secret", sign, lambda text, _: matches_of(regex, text, "secret"))


# Labels


class _Strength(Enum):
    PASSPHRASE = auto()
    """Any value, even a sentence."""
    PASSWORD = auto()
    """Any value but a known fact. In running text, where a value has no clear end, no plain word."""
    WEAK = auto()
    """A value that mixes letters with digits or symbols."""
    TOKEN = auto()
    """A long value that looks random."""
    AUTHORIZATION = auto()
    COOKIE = auto()


_PASSWORDS = (
    r"pass ?(?:word|wd|code)|pwd|secret|passwort|kennwort|wachtwoord|mot de passe|contraseña|senha|пароль"
    r"|パスワード|密码|비밀번호"
)
_KEYS = (
    r"(?:api|access|account|secret|private|subscription|encryption|signing|master|license|functions)"
    r"[ _.-]?key(?:[ _.-]base)?"
)
_SERVICES = r"db|database|sql|mysql|pg|postgres|redis|smtp|mail|ftp|ssh|proxy|user|admin|root|login"
_TOKENS = r"(?:api|access|auth|bearer|refresh|session|security|private) ?token"
_LABEL = re.compile(
    rf"(?:(?P<before>\w+) )??(?:\w*?(?:(?P<PASSPHRASE>pass ?phrase)"
    rf"|(?P<PASSWORD>{_PASSWORDS}|{_KEYS}|{_TOKENS}|\b(?:{_SERVICES}|credential) ?(?:pass|pw))"
    r"|(?P<TOKEN>token(?!s)))|\b(?:(?P<short>pass|pw)|(?P<WEAK>credential)|(?P<key>key(?!s)|auth)"
    rf"|(?P<AUTHORIZATION>authori[sz]ation)|(?P<COOKIE>cookie)))s?(?: (?:{NEUTRAL}))*$"
)
# A word before a label that gives it another meaning, as in `next_page_token` or `prior_authorization`.
_OTHER_MEANING = re.compile(
    r"page|paging|pagination|next|prev(?:ious)?|continuation|continue|cursor|sync|resume|delta|scroll|skip"
    r"|idempotency|prior|pre|payment|card|work|return|travel|medical|insurance|boarding|day|season"
    r"|public|primary|foreign|partition|sort|row|cache|object|issue|project"
)
_VARIABLE = re.compile(r"[A-Z0-9]_(?:KEY|TOKEN|PASS|PW)")  # As in `OPENAI_KEY`.
_QUESTION = re.compile(r"has|is|needs?|requires?|uses?|show|hide|forgot|reset|change|no|with|without")


@lru_cache(maxsize=4096)
def _strength(label: str) -> _Strength | None:
    match = _LABEL.search(" ".join(re.findall(r"[^\W_]+", words(label))))
    if not match:
        return _Strength.WEAK if label.startswith("credential:") else None
    group, before = match.lastgroup or "", match["before"] or ""
    is_variable = bool(_VARIABLE.search(label))
    if group in ("PASSPHRASE", "PASSWORD"):
        return _Strength.WEAK if _QUESTION.fullmatch(before) else _Strength[group]
    if _OTHER_MEANING.fullmatch(before):
        return None
    if group == "short":
        return _Strength.PASSWORD if is_variable else _Strength.WEAK
    if group == "key":
        is_secret = is_variable or match["key"] == "auth" or label.startswith("credential:")
        return _Strength.TOKEN if is_secret else None
    return _Strength.WEAK if group == "TOKEN" and is_variable else _Strength[group]


# Values

_COMMON_WORD = (
    r"a|an|the|is|are|was|be|to|of|for|or|and|in|on|at|by|if|it|as|not|no|too|must|should|cannot|can|does|has"
    r"|your|please|this|that|with|from|here|characters?|flag|option|argument"
)
_FACT = re.compile(
    rf"(?i:{_COMMON_WORD}|true|false|yes|off|none|null|nil|undefined|n/a|unknown|empty|blank|set|unset|reset"
    r"|ok|good|weak|medium|strong|valid|invalid|correct|incorrect|wrong|missing|present|absent|pending|active"
    r"|inactive|optional|mandatory|hidden|sent|success|failure|error|lost|forgotten|same|default|auto|always"
    r"|never|[a-z]{3,}[^e]ed|str|string|text|bytes|int|integer|number|bool|boolean|object|any|varchar\S*"
    r"|secretstr|x+|your[ _-].*)[.!]?"
    r"|[\W_]*|\d{1,3}|\d{4}-\d\d-\d\d(?:[T ][\d:.+Z-]*)?"
    # References to a secret that is kept elsewhere.
    r"|\$[A-Z_][A-Z_0-9]*|\$[a-z_]+|\$?\{.*\}|\$[({].*|\{\{.*|<[^<>]*>|\[[A-Za-z _]*\]|%\w+%|%s"
    r"|(?:[A-Z]+_)+(?:KEY|TOKEN|PASSWORD|SECRET)|(?:https?://|arn:)[^\s@]*"
    r"|[~.]?/[a-z._-][a-z\d._-]{0,19}(?:/[\w.-]{1,19})*/?|[A-Z]:\\+[A-Z][a-z]+\\.*"  # Paths, as after `pwd`.
    r"|(?:[\w.-]{1,30}/)+[\w-]{1,60}\.[a-z]{2,7}"  # Files, as after `S3_KEY`.
)
_PROSE = re.compile(
    rf"(?i)(?<!\S)(?:{_COMMON_WORD}|[a-z]{{3,}}ed|invalid|incorrect|wrong|missing)(?![^\s.,])"
)
_MIXED = re.compile(r"[^\W\d_]\d|\d[^\W\d_]|\w[@#$%*+=&^!]+\w|[^\W\d_][-_@#$%*+=&^!.]\d\d|[a-z][A-Z]\w*[A-Z]")
_NO_WORD = re.compile(r"[\d@#$%+=&^]|\w[*!]\w|[a-z][A-Z]")
_RANDOM = re.compile(r"(?![A-Z]{2,5}-[\d-]+$|0x[0-9a-fA-F]{40}$)[\w.~+/=:|-]{16,}", re.ASCII)
_CODE = re.compile(
    r"[A-Za-z_][A-Za-z_.]*(?:\(|\[[\"'A-Za-z])(?![^\"']*\d).*|[a-z_]+(?:\.[A-Za-z_]+)+|await|new|Optional.*"
)

_PARAMETER = r"[\w-]+=(?:\"[^\"\n]*\"|[^\s,\"']+)"
_CREDENTIALS = re.compile(
    rf"(?:(?P<scheme>[A-Za-z][\w-]*) +)?"
    rf"(?P<value>{_PARAMETER}(?:, *{_PARAMETER})*|[^\s\"'`,;<|*)]*[^\s\"'`,;<|*).])"
)
_LONGER_THAN_A_WORD = 18
_REFERENCE_WORD = re.compile(r"(?i)code|number|no|id|ref(?:erence)?")
_COOKIE = re.compile(
    r"(?:; *)?(?P<name>[\w.$%\[\]-]+)(?:=(?P<quote>\"?)(?P<value>[^\s;\"'=][^\s;\"'`]*)?(?P=quote))?"
)
_COOKIE_ATTRIBUTE = re.compile(r"(?i)(?:; *(?:path|domain|expires|max-age|samesite|priority)=[^;\n\"']*)*")


def _is_secret(strength: _Strength, value: str, *, is_whole: bool) -> bool:
    """`is_whole` says that the value is all that follows its label, and not a word of running text."""
    if _FACT.fullmatch(value) or BLANK in value:
        return False
    if strength is _Strength.PASSPHRASE and is_whole:
        return True
    if strength in (_Strength.PASSWORD, _Strength.PASSPHRASE):
        if not is_whole:
            return len(value) > 3 and bool(_NO_WORD.search(value))
        is_sentence = " " in value and len(value) > 6 and _PROSE.search(value) and not _MIXED.search(value)
        return not is_sentence
    if strength in (_Strength.WEAK, _Strength.COOKIE):
        return len(value) > 5 and " " not in value and bool(_MIXED.search(value))
    return bool(_RANDOM.fullmatch(value) and _MIXED.search(value))


def _secrets_in(strength: _Strength, text: str, start: int, end: int, *, is_whole: bool) -> Iterator[_Range]:
    """Yield the secret parts of the value between `start` and `end`."""
    if strength is _Strength.AUTHORIZATION:
        yield from _credentials(text, start, end)
    elif strength is _Strength.COOKIE and (cookies := list(_cookies(text, start, end))):
        yield from cookies
    elif _is_secret(strength, text[start:end], is_whole=is_whole):
        yield start, end


def _credentials(text: str, start: int, end: int) -> Iterator[_Range]:
    """An `Authorization` header's credentials follow a scheme, which may be any word, or stand alone."""
    if not (match := _CREDENTIALS.match(text, start, end)):
        return
    scheme, value = match["scheme"] or "", match["value"]
    if scheme.lower() in ("basic", "bearer", "token"):
        is_secret = _is_secret(_Strength.PASSWORD, value, is_whole=False)
    elif scheme and not (_FACT.fullmatch(scheme) or _REFERENCE_WORD.fullmatch(scheme)):
        is_long = len(value) >= _LONGER_THAN_A_WORD and value.isascii() and value.isalnum()
        is_secret = is_long or _is_secret(_Strength.WEAK, value.replace(" ", ""), is_whole=True)
    else:
        is_secret = _is_secret(_Strength.TOKEN, value, is_whole=True)
    if is_secret:
        yield match.span("value")
    elif BLANK not in value and _is_secret(_Strength.TOKEN, scheme, is_whole=True):
        yield match.span("scheme")  # It was no scheme, but a token with more text after it.


def _cookies(text: str, start: int, end: int) -> Iterator[_Range]:
    while (cookie := _COOKIE.match(text, start, end)) and (
        attributes := _COOKIE_ATTRIBUTE.match(text, cookie.end(), end)
    ):
        if cookie["value"] and not _FACT.fullmatch(cookie["value"]):
            yield cookie.span("value")
        start = attributes.end()


# Labels in text

_LABEL_WORD = re.compile(
    rf"(?:{_PASSWORDS}|pass ?phrase|pass|pw|token|key(?:_base)?|auth(?:ori[sz]ation)?|cookie|credential)s?"
    rf"(?:[_.-]?(?:{NEUTRAL})){{0,3}}(?![a-z0-9])",
    re.IGNORECASE,
)
_NAME_BACKWARDS = re.compile(r"(?P<own>[\w.-]*)(?: [^\W\d_]+)?")
_CLOSE = r"[\"'`*_\]]{0,4}"  # What may close a label: quotes, or Markdown's emphasis.
_ATTRIBUTE = r"[\"']?[\w-]+[\"']? ?[:=] ?(?:\"[^\"\n]{0,99}\"|'[^'\n]{0,99}'|\w{1,99})"
_ASIDE = r"(?: \([\w ]{1,30}\))?"  # As in `Password (admin)`.
_VALUE_KEY = r"[\"']?(?:parameter)?val(?:ue)?[\"']? ?[:=] ?"
_IS = r"(?:is|was|has been)(?: now)?(?: (?:re)?set to| changed to)?|ist|lautet|est|es|é|è"
# What may stand between a label and its value. The group's name says what kind of link it is.
_LINK = re.compile(
    rf"(?P<pair>{_CLOSE}(?:,?\s{{0,40}}{_ATTRIBUTE}){{0,2}}?,?\s{{0,40}}{_VALUE_KEY})"
    r"|(?P<element>(?:[\"']?(?:\s+[\w:-]+=[\"'][^\"'<>]*[\"']){0,4}"
    r"|</(?:name|key)>(?:\s*<\w+>[^<]{0,99}</\w+>){1,3}?\s*<value"
    r"|:?</(?:name|key|td|th|dt)>\s*<[\w:]+(?: [^<>]{0,99})?)>"
    rf"\s*(?:<(?:{NEUTRAL})>\s*)?(?:<!\[CDATA\[)?)"
    rf"|(?P<cell>{_CLOSE}{_ASIDE}:?{_CLOSE} *\| *)"
    rf"|(?P<block>{_CLOSE} ?[:=]{_CLOSE} *(?:\{{|(?:[|>]-?)?\r?\n))"
    rf"|(?P<equals>{_CLOSE}(?:: (?:str|string) )? *(?::=|=>|=(?!=)) *)"
    rf"|(?P<colon>{_CLOSE}{_ASIDE}(?:</\w+>)? *:(?!:)(?:[*_]{{1,2}}(?=\s)|</\w+>)?[ \t]*)"
    rf"|(?P<words>{_CLOSE}(?:(?: (?:for|of|on|to)(?: [\w.@'-]+){{1,4}}?)?(?: (?:{_IS}):?|:)"
    r"| to| -+>?| →|'s) +|は *|是|[*_]{0,2}\r?\n\s{0,9})"
    r"|(?P<argument>[\"'], ?(?=[\"'])|\((?=[\"']))"
    r"|(?P<space>[ \t]+(?:\\\r?\n\s*)?)",
    re.IGNORECASE,
)
_VALUE_BEFORE = re.compile(
    rf"(?i){_VALUE_KEY}([\"']?)(?P<value>[^\"'\n]+?)\1(?:,\s*| +|\r?\n +)"
    r"[\"']?(?:name|key|type)[\"']? ?[:=] ?[\"']?$"
)
_QUOTED = re.compile(
    r"[bfru]?(?P<quote>[\"'`]|\*\*)(?P<value>[^\s,:)\]}\"'][^\n]{0,4095}?)(?P=quote)(?![A-Za-z0-9])"
    r"|[“‘「](?P<other>[^\n”’」]{1,999})[”’」]"
)
_BARE = re.compile(r"[\"'`]?+(?P<value>[^\s\u3000-\u9fff]{1,4096})")
_BARE_END = re.compile(r"[\"'`](?:$|[,;:)\]}>/.])|</|<br|[,;][\w-]+[=:]|(?:[.,;:?)\]}]|\*\*){1,4}$")
_NEXT_PARAMETER = re.compile(r"&(?:amp;)?[a-z_][\w.\[\]-]*=")
_UNTIL = {
    "element": re.compile(r"[^<\n]{1,4096}?(?=\s{0,99}(?:\]\]>\s*)?</)"),
    "cell": re.compile(r"[^|\n]{1,4096}?(?= {0,99}(?:\||\r?$))", re.MULTILINE),
}
# What shows that a label opens no element, as in `</password>` or HTML's `<label for="password">`.
_NO_ELEMENT_NAME = ("/", 'for="', 'class="', 'href="#')
_LINE_REST = re.compile(r"[^\r\n]{0,8192}")
_FIELD_START = re.compile(r"(?:^|[\n,;.{|])[\W\d]*(?:[\w-]+ ){0,2}\W*$")
_FIELD_END = re.compile(r"[ \t]*(?:$|[\r\n#}]|, *[\w ]+:)")
_TABLE_RULE = re.compile(r"[^\n]{0,999}\n[ :|+]*-")
_BLOCK_MEMBER = re.compile(r"[\s,]*(?:- )?[\"']?(?P<key>[\w.-]+)[\"']? ?[:=](?: +|(?=[\"']))")
_BLOCK_LINE = re.compile(r"\s{0,99}(?:```\w*\s+|- )?")
_BLOCK_MEMBERS = 50


def _by_label(text: str, label: str) -> Iterator[Match]:
    ranges: list[_Range] = []
    if (strength := _strength(label)) and (value := text.strip()):
        start = text.index(value[0])
        ranges += _secrets_in(strength, text, start, start + len(value), is_whole=True)
    for word in _LABEL_WORD.finditer(text):
        before = _NAME_BACKWARDS.match(text[max(0, word.start() - MAX_LABEL) : word.start()][::-1])
        assert before  # The pattern matches an empty text too.
        if strength := _strength(name := before[0][::-1] + word[0]):
            ranges += _after_label(strength, name, text, word.start() - len(before["own"]), word.end())
    return ((start, end, text[start:end]) for start, end in ranges)


def _after_label(strength: _Strength, name: str, text: str, start: int, end: int) -> Iterator[_Range]:
    """Yield the secrets that the label between `start` and `end` names."""
    if text.endswith(("'", '"', ": "), 0, start) and (
        pair := _VALUE_BEFORE.search(text, max(0, start - 300), start)
    ):
        yield from _secrets_in(strength, text, *pair.span("value"), is_whole=True)
    if not (link := _LINK.match(text, end)):
        return
    kind, place = link.lastgroup or "", link.end()
    if kind == "block":
        yield from _in_block(strength, name, text, start, place)
    elif kind in _UNTIL:
        if not text.endswith(_NO_ELEMENT_NAME, 0, start) and (value := _UNTIL[kind].match(text, place)):
            is_last = kind == "cell" and not text[value.end() : value.end() + 100].lstrip(" ").startswith("|")
            if is_last and _column(text, start):  # It may be a shell's pipe, as in `cat secret | base64`.
                return
            may_be_heading = kind == "cell" and (is_last or _TABLE_RULE.match(text, place))
            span = _quoted_at(text, place) or value.span()
            yield from _secrets_in(strength, text, *span, is_whole=not may_be_heading)
    elif kind == "space" and not text.startswith("-", start):
        if strength is _Strength.PASSWORD:  # As in `.netrc`, or SQL's `PASSWORD '...'`.
            yield from _value_at(_Strength.WEAK, text, place, "words")
    else:
        is_field = kind == "colon" and _FIELD_START.search(text[max(0, start - MAX_LABEL) : start])
        is_variable = link[0] == "=" and text[start:end].isupper() and not text.endswith(("?", "&"), 0, start)
        yield from _value_at(
            strength, text, place, "field" if is_field else "variable" if is_variable else kind
        )


def _in_block(strength: _Strength, name: str, text: str, start: int, place: int) -> Iterator[_Range]:
    """Yield the secrets nested under a label: in braces, in YAML's indented lines, or on the next line."""
    in_braces, depth = text[place - 1] == "{", _column(text, start)
    for _ in range(_BLOCK_MEMBERS):
        member = _BLOCK_MEMBER.match(text, place)
        if not member or not (in_braces or _column(text, member.start("key")) > depth):
            break
        if inner := _strength(nested_label(name, member["key"])):
            yield from _value_at(inner, text, member.end(), "field")
        rest = (
            in_braces and (_QUOTED.match(text, member.end()) or _BARE.match(text, member.end()))
        ) or _LINE_REST.match(text, member.end())
        place = rest.end() if rest else len(text)
    if not in_braces and text[place - 1] == "\n" and (line := _BLOCK_LINE.match(text, place)) and not member:
        yield from _value_at(strength, text, line.end(), "words")


def _column(text: str, place: int) -> int:
    return place - text.rfind("\n", max(0, place - 200), place) - 1


def _quoted_at(text: str, place: int) -> _Range | None:
    match = _QUOTED.match(text, place)
    return match.span(match.lastgroup or 0) if match else None


def _value_at(strength: _Strength, text: str, place: int, link: str) -> Iterator[_Range]:
    """Yield the secret parts of the value that starts here, whose end must still be found."""
    if quoted := _quoted_at(text, place):
        yield from _secrets_in(strength, text, *quoted, is_whole=link != "argument")
        return
    if not (bare := _BARE.match(text, place)) or bare["value"].startswith(("-", ",")):
        return
    start, end = bare.span("value")
    line = _LINE_REST.match(text, start)
    assert line  # The pattern matches an empty text too.
    is_header = strength in (_Strength.AUTHORIZATION, _Strength.COOKIE)
    takes_line = is_header or (strength is _Strength.PASSPHRASE and link == "field")
    if takes_line and (found := list(_secrets_in(strength, text, start, line.end(), is_whole=True))):
        yield from found
    elif strength is not _Strength.AUTHORIZATION:
        yield from _bare_value(strength, text, start, end, link)


def _bare_value(strength: _Strength, text: str, start: int, end: int, link: str) -> Iterator[_Range]:
    """Yield the secret in an unquoted word, less the punctuation or the next parameter that follows it."""
    if link == "equals" and (parameter := _NEXT_PARAMETER.search(text, start, end)):
        end = parameter.start()
    if link != "variable" and _CODE.fullmatch(text[start:end].rstrip(",;)")):
        return
    if stop := _BARE_END.search(text, start, end):
        end = stop.start()
    if link != "variable" and _is_program_variable(text, start, end, link):
        return
    if link == "words" and text[start:end].isalpha() and text.startswith(":", end):
        return  # It is the next line's key, as Kubernetes' `valueFrom:` is.
    is_whole = link in ("variable", "equals", "pair", "space") or (
        link == "field" and bool(_FIELD_END.match(text, end))
    )
    yield from _secrets_in(strength, text, start, end, is_whole=is_whole)


def _is_program_variable(text: str, start: int, end: int, link: str) -> bool:
    """As in `connect(password=given)` or `self.password = password`."""
    if not (name := text[start:end]).replace("_", "").isalpha():
        return False
    if link == "equals" and text.startswith((",", ")"), end):
        return True
    return bool(_strength(name)) and (text.startswith((",", ";", ")"), end) or text.endswith("= ", 0, start))


# Places in URLs, commands and code where a secret has no label

_SAME_COMMAND = r"(?:[^\n|;]|\\\n){0,500}?"
_ARGUMENT = r"(?:\"(?P<double>[^\"\n]+)\"|'(?P<single>[^'\n]+)'|(?P<value>[^\s\"'`]+))"
_PLACES = {
    r"://[^\s:/@\"']*:[^\s/\"']+@": r"://[^\s:/@\"']{0,256}:(?P<value>[^\s/\"']{1,256})@",
    r"(?i:bearer) +[\w.~+/-]{6}": r"(?i:bearer) +(?![a-z-]+\b)(?P<value>[\w.~+/-]{15,}[\w~+/-]=*)",
    r"curl\s": rf"\bcurl\b{_SAME_COMMAND}\s(?:-[a-zA-Z]*[uU]|--(?:proxy-)?user)[ =]?"
    r"(?:\"[^\s:\"]*:(?P<double>[^\"\n]+)\"|'[^\s:']*:(?P<single>[^'\n]+)'|[^\s:]*:(?P<value>[^\s\"'`]+)"
    r"|[\"']?(?P<user>[\w-]{16,}):)",  # With no password, the user's name is the key.
    r"\s-p\S": rf"\b(?:mysql|mariadb)\w*{_SAME_COMMAND}\s-p{_ARGUMENT}",
    r"sshpass|mongosh|login\s+-|login\s\S+\s+-": r"\b(?:sshpass|mongosh|(?:docker|podman|az|oc) login)\b"
    rf"{_SAME_COMMAND}\s-p ?{_ARGUMENT}",
    # An ODBC connection string. A name in braces is a template's field.
    r"(?i:pwd|password)=\{": r"(?i:pwd|password)=\{(?![A-Za-z_.]+\})"
    r"(?P<value>[^\s{}\"']{1,256})\}(?=[;\"']|$)",
    r"redis-cli": rf"\bredis-cli\b{_SAME_COMMAND}\s-a {_ARGUMENT}",
    r"(?i:identified by)": r"(?i:identified by) '(?P<value>[^'\n]+)'",
    r"[aA]uth ?=? ?\(": r"[aA]uth ?=? ?\([\"'][^\"'\n]*[\"'], ?[\"'](?P<value>[^\"'\n]+)[\"']\)",
}


def _place_detector(sign: str, pattern: str) -> Detector:
    regex = re.compile(pattern)

    def find(text: str, label: str) -> Iterator[Match]:
        for match in regex.finditer(text):
            if _is_secret(_Strength.PASSWORD, value := match[group := match.lastgroup or 0], is_whole=True):
                yield *match.span(group), value

    return Detector("secret", sign, find)


_CURL_COOKIES = re.compile(rf"\bcurl\b{_SAME_COMMAND}\s-b ?[\"']?")


def _curl_cookies(text: str, label: str) -> Iterator[Match]:
    for flag in _CURL_COOKIES.finditer(text):
        for start, end in _cookies(text, flag.end(), len(text)):
            yield start, end, text[start:end]


_LONG_LABELS = "|".join(map(sign_of, re.split(r"\|(?![^(]*\))", _PASSWORDS)))
# Short labels are common words, so they count only where a link or the end of a name follows.
_LABEL_SIGN = (
    rf"(?i:{_LONG_LABELS}|{_KEYS}|pass ?phrase|authori[sz]ation|cookie|credential|-(?:token|pass|auth) )"
    r"|_(?:KEY|TOKEN|PASS|PW)[^A-Z]|(?i:token|pass|pw|auth)"
    r"(?:[^a-zA-Z_., -]|,\S| +[:=|(-]| (?i:is|was|for|of|on|to) "
    r"|[_.-]?(?i:val|str|new|old|prod|dev|stag|live|prim|second|\d))"
)
SECRETS = (
    Detector("secret", _LABEL_SIGN, _by_label, _strength),
    Detector("secret", r"curl\s", _curl_cookies),
    *map(_format_detector, _FORMATS),
    *(_place_detector(sign, pattern) for sign, pattern in _PLACES.items()),
)
