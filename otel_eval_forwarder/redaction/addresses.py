"""Finds e-mail addresses and IP addresses."""

import ipaddress
import re
from collections.abc import Iterator

from otel_eval_forwarder.redaction.detector import Detector, Match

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
# As in `v1.2.3.4`, `version: 1.2.3.4`, `pkg==1.2.3.4` and a browser's `Chrome/120.0.0.0`.
_BEFORE_VERSION = re.compile(
    r"(?:\b[vV]|[a-z][=~]=|(?<![\w/])[A-Z][a-z]\w*/"
    r"|(?i:version|\bver|\bbuild|\brelease|firmware|\bsection|バージョン)(?: is| to|は)?[\s\"':=.]*)$"
)
_VERSION_REACH = 24


def _emails(text: str, key: str) -> Iterator[Match]:
    for domain in _DOMAIN.finditer(text):
        at = domain.start()
        if mailbox := _MAILBOX_BACKWARDS.match(text[max(0, at - _MAX_MAILBOX) : at][::-1]):
            start = at - mailbox.end()
            yield start, domain.end(), text[start : domain.end()].lower()


def _ipv4s(text: str, key: str) -> Iterator[Match]:
    for match in () if "version" in key else _IPV4.finditer(text):
        octets, start = list(map(int, match[0].split("."))), match.start()
        if max(octets) < 256 and not _BEFORE_VERSION.search(text, max(0, start - _VERSION_REACH), start):
            yield *match.span(), ".".join(map(str, octets))


def _ipv6s(text: str, key: str) -> Iterator[Match]:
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
