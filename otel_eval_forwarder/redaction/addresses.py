"""Finds e-mail addresses and IP addresses."""

import ipaddress
import re
from collections.abc import Iterator

from otel_eval_forwarder.redaction.detector import Detector, Match
from otel_eval_forwarder.redaction.labels import key_words, words

# Latin, Greek and Cyrillic. Scripts without spaces run up to an address, and are no part of it.
_LETTER = "A-Za-z\u00c0-\u024f\u0300-\u052f\u1e00-\u1eff"
_DOMAIN = re.compile(
    rf"@(?!\dx\.(?:png|jpe?g|gif|webp|svg))(?:[\w-]{{1,63}}\.){{1,8}}(?:xn--[a-z0-9]+|[{_LETTER}]{{2,24}})"
)
# `=`, `/`, `?` and `|` far more often come before an address, as does the quote of Python's `b'...'`.
_MAILBOX_BACKWARDS = re.compile(
    rf"(?:[{_LETTER}0-9._+%&#$!*~^-]|['\u2019](?=\w)(?![bfru]\b))*[{_LETTER}0-9_]|\w{{1,16}}"
)
_MAX_MAILBOX = 128

_IPV4 = re.compile(r"[0-9](?<![0-9]{2})(?<![0-9]\.[0-9])[0-9]{0,2}(?:\.[0-9]{1,3}){3}(?!\.?[0-9])")
_IPV6 = re.compile(
    r"(?<![0-9a-z])(?:[0-9a-f]{1,4}|(?=::))(?::[0-9a-f]{0,4}){2,8}(?:(?:\.[0-9]{1,3}){3})?(?![0-9a-z])",
    re.IGNORECASE | re.ASCII,
)
# A user at a host, as in `git@github.com:a/b.git`, `ssh root@db.example.org` or a URL, is no mailbox.
_BEFORE_LOGIN = re.compile(r"(?:://[^\s/?#]*|\b(?:ssh|sftp)(?: -\w(?: \S+)?)* )$")
_AFTER_LOGIN = re.compile(r":(?:[/~]|[\w./-]+\.git\b)")

# Four numbers are a version after `v`, `pkg==`, `pkg-` or `Chrome/`, in a heading, or before `-beta`.
_BEFORE_VERSION = re.compile(r"(?:\b[vV]|[a-z][=~<>]=|(?<![\w/])[A-Z][a-z]\w*/|(?:^|\n)#+ \[)$")
_AFTER_VERSION = re.compile(
    r"(?i)-(?:alpha|beta|rc|dev|preview|snapshot)|\.(?:tar|zip|jar|whl|exe|msi|dll|nupkg)\b"
)
# Otherwise the nearest of these words decides, in the label or in the text before the numbers.
_TOPIC = re.compile(
    r"(?P<version>version|バージョン|\b(?:ver|build|firmware|changelog|section|clause"
    r"|(?:releas|upgrad|downgrad|updat|install|patch|bump)(?:e|es|ed|ing|s)?)\b)"
    r"|\b(?:ips?|ipv|addr\w*|host\w*|server|client|peer|gateway|dns|proxy|router|node|machine|subnet|ping|ssh"
    r"|connect\w*|log ?in|block\w*|https?|on|at)\b"
)
_PRIVATE = re.compile(r"(?:10|127|192\.168|172\.(?:1[6-9]|2\d|3[01]))\.")
_NAMED_VERSION = re.compile(
    r"(?:version|バージョン|\b(?:ver|build|release|firmware|section))(?: is| to|は)?\W*$"
)
_PORT_OR_MASK = re.compile(r"[:/]\d")
_REACH = 48  # Characters before a value in which a word may say what it is.


def _emails(text: str, label: str) -> Iterator[Match]:
    for domain in _DOMAIN.finditer(text):
        at = domain.start()
        if mailbox := _MAILBOX_BACKWARDS.match(text[max(0, at - _MAX_MAILBOX) : at][::-1]):
            start = at - mailbox.end()
            is_login = _BEFORE_LOGIN.search(text, max(0, start - _REACH), start) or text[start:at] == "git"
            if not (is_login or _AFTER_LOGIN.match(text, domain.end())):
                yield start, domain.end(), text[start : domain.end()].lower()


def _ipv4s(text: str, label: str) -> Iterator[Match]:
    for match in _IPV4.finditer(text):
        octets = list(map(int, match[0].split(".")))
        if max(octets) < 256 and not _is_version(match, octets, label):
            yield *match.span(), ".".join(map(str, octets))


def _is_version(match: re.Match[str], parts: list[int], label: str) -> bool:
    text, (start, end) = match.string, match.span()
    before = text[max(0, start - _REACH) : start]
    context = f"{key_words(label)} {words(before)}"
    if _BEFORE_VERSION.search(before) or _AFTER_VERSION.match(text, end) or _NAMED_VERSION.search(context):
        return True
    if _PRIVATE.match(match[0]) or _PORT_OR_MASK.match(text, end):
        return False
    if topics := list(_TOPIC.finditer(context)):
        return bool(topics[-1]["version"]) and parts[0] < 32
    return max(parts) < 32 and 0 in parts  # Fewer than one address in 10,000 is like this.


def _ipv6s(text: str, label: str) -> Iterator[Match]:
    for match in _IPV6.finditer(text):
        for written in (match[0], match[0].rpartition(":")[0]):  # A colon or a port may follow.
            if address := _ipv6(written):
                yield match.start(), match.start() + len(written), address
                break


def _ipv6(written: str) -> str | None:
    try:
        address = ipaddress.IPv6Address(written)
    except ValueError:
        return None
    # A short one outside the ranges in use is more likely code, such as `a[1::2]`.
    is_long = len(re.findall(r"\w+", written)) > 3
    return str(address) if is_long or re.match(r"(?i)(?:2\w|f[cdef])\w\w:", written) else None


EMAIL = Detector("email", r"@[\w\x80-\xff\\%-]+\.", _emails)
IPV4 = Detector("ip", r"\d\.\d{1,3}\.\d{1,3}\.\d", _ipv4s)
IPV6 = Detector("ip", r"[[:xdigit:]]::|::[[:xdigit:]]|(?::[[:xdigit:]]{1,4}){6}", _ipv6s)
