"""Finds card numbers, IBANs, US social security numbers and phone numbers."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from string import hexdigits

import phonenumbers
from stdnum import iban, luhn, numdb
from stdnum.iso7064 import mod_97_10

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.redaction.detector import Detector, Match, sign_of
from otel_eval_forwarder.redaction.labels import MAX_LABEL, key_words, words
from otel_eval_forwarder.settings import PREFIX

_DASH = "\\-\u30fc"  # Japanese keyboards give the long vowel mark for a dash.
_GAP_SIGN = r"(?:[ ()./+-]|\xe3\x83\xbc|\\+u30[fF][cC]){0,3}"
_DIGITS = re.compile("[0-9]+")
_EARLIER_NUMBER = re.compile(r"\d\d")
_UUID_FORM = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_UUID = re.compile(_UUID_FORM)
_UUID_LENGTH = 36
_ALPHANUMERICS = re.compile("[0-9A-Za-z]*")

_NUMBERS = re.compile(rf"[0-9][0-9 ()./+{_DASH}]{{6,}}")
_OPENING = len("(+ ")

_HARMLESS = rf"(?:{_UUID_FORM}|(?:19|20)\d\d-[01]\d-[0-3]\d|\d+\.\d{{5,}})"
"""A UUID, a date or a fraction. They are in most traffic, and no value is within one."""

_CARD_RUN = re.compile(
    rf"[0-9]{{4}}(?:\.[0-9]{{4}}){{2,3}}(?:\.?[0-9]{{1,3}})?|[0-9]+(?:(?:[ {_DASH}]{{1,3}}|\+)[0-9]+)*"
)
# Issuers' prefixes and lengths. No card starts as a Unix time of 13, 16 or 19 digits does, or as a date.
_ISSUED = re.compile(
    r"[3-6]\d{11,18}|0604\d{8,15}|(?:1\d{3}|2131)\d{11}|(?:2[2-7]|81)\d{14,17}|(?!1[5-8]|20)\d{16}"
)
_CARD_LABEL = re.compile(
    r"(?:\b(?:(?:credit|debit|master)?card(?:s|number)?|cc|ccn|pan|visa|amex|maestro)\b|カード|卡号)"
    r"(?!.*(?:\b(?:id|order|ref\w*|tracking|transaction|time\w*|at)\b|注文))"
)
_CARD_DIGITS = range(12, 20)

_IBAN_LENGTHS = {
    country: 4 + sum(map(int, _DIGITS.findall(facts["bban"])))
    for _, country, _, facts, _ in numdb.get("iban").prefixes
}
_IBAN_START = re.compile(rf"([A-Za-z]{{2}})[ {_DASH}]?[0-9]{{2}}")
_IBAN_LABEL = re.compile(r"\biban")
_IBAN_GAP = rf"[ .{_DASH}]{{0,3}}"
_IBAN_REST = {
    country: re.compile(rf"(?:{_IBAN_GAP}[0-9A-Za-z]){{{n - 4}}}") for country, n in _IBAN_LENGTHS.items()
}
# Some thirty countries use IBANs that are not in the registry.
_UNREGISTERED_REST = re.compile(rf"(?:{_IBAN_GAP}[A-Za-z]){{0,4}}(?:{_IBAN_GAP}[0-9]){{11,26}}")

_SSN_GAP = f"[ .{_DASH}]"
_SSN = re.compile(
    rf"(?<![0-9])(?<![0-9]-)[0-9]{{3}}{_SSN_GAP}{{1,3}}[0-9]{{2}}{_SSN_GAP}{{1,3}}[0-9]{{4}}(?!-?[0-9])"
)
_LABELLED_SSN = re.compile(rf"(?<![0-9])[0-9](?:{_SSN_GAP}?[0-9]){{8,12}}?(?![.{_DASH}]?[0-9])")
_SSN_LABEL = re.compile(r"\bssns?\b|\bss ?#|social ?sec|\bsocial\b|\btax ?(?:payer )?id|\bi?tin\b|社会保障")

_PHONE_RUN = re.compile(
    rf"(?:\((?=\+?[0-9]{{1,5}}\)))?(?:\+ ?)?[0-9]+(?:(?:\)?[ ./{_DASH}]?\(?| - )[0-9]+)*+"
)
_LATER_PHONE = re.compile(r" (?=\(|0[1-9]|\d{3}[.-]\d{3}[.-])")
_EXTENSION = re.compile(r"x\d{1,5}\b")
_PHONE_LABEL = re.compile(
    r"\b(?:(?:tele|cell)?phones?|t[eé]l[eé]?(?:fon\w*|phone)?|mobile?|cell|fax|whats ?app|msisdn)\b"
    r"|\b(?:call|contact|text|reach|ring)(?:ed)?(?: \w+){0,2} (?:at|on)\b|\b(?:call|dial)\W*$"
    r"|\b(?:my|contact) number\b|電話|携帯|电话|手机|전화|телефон"
)
_PHONE_DIGITS = range(7, 18)  # The longest include a prefix for dialling abroad.
_NATIONAL = phonenumbers.PhoneNumberFormat.NATIONAL
_NATIONAL_DIGITS = range(9, 13)
# As in North America, with an area code in brackets, or in groups after a trunk or international prefix.
_PHONE_SHAPE = re.compile(
    r"(?:(?:00)?1[ .-]?)?\d{3}[ .-]\d{3}[ .-]\d{4}|(?:(?:00)?1[ .-]?)?\(\d{2,5}\)(?:[ .-]?\d){5,9}"
    r"|(?=\d{2,5}[ ./-])(?:0[1-9](?:[ ./-]?\d){7,9}|0(?:0|11 )[1-9](?:[ .-]?\d){9,12})"
)
_DATE_OR_DECIMAL = re.compile(
    r"(?:(?:19|20)\d\d([./-])\d\d?\1\d\d?|\d\d?([./-])\d\d?\2(?:19|20)\d\d)(?: .*)?|\+?\d+\.\d+"
    r"|\d{1,3}(?:\.\d{1,3}){3}"
)
_SUBSCRIBER_DIGITS = 9  # What a number's national and international forms have in common.


def _is_labelled(pattern: re.Pattern[str], text: str, start: int, label: str) -> bool:
    """Whether the text's label, or the words since the last number, say what the value at `start` is."""
    before = _EARLIER_NUMBER.split(text[max(0, start - MAX_LABEL) : start])[-1]
    return bool(pattern.search(key_words(label)) or pattern.search(words(before)))


def _detector(
    kind: str, sign: str, find: Callable[[str, str], Iterator[Match]], labels: re.Pattern[str]
) -> Detector:
    return Detector(kind, sign, find, lambda name: labels.search(key_words(name)), _HARMLESS)


def _digits_sign(count: int) -> str:
    return rf"\d(?:{_GAP_SIGN}\d){{{count - 1}}}"


def _digits(text: str) -> str:
    return "".join(_DIGITS.findall(text))


def _stands_alone(text: str, start: int, end: int) -> bool:
    """Whether these digits are no part of an ID or of a fraction. A word may touch them."""
    before, after = text[max(0, start - _UUID_LENGTH) : start], text[end : end + _UUID_LENGTH]
    touching = "".join(m[0] for side in (before[::-1], after) if (m := _ALPHANUMERICS.match(side)))
    if touching and (not touching.isalpha() or not touching.strip(hexdigits)):
        return False
    if re.match(r"\.[0-9]", after) or re.match(r"\.[0-9]", before[::-1]):
        return False
    uuids = _UUID.finditer(text, start - len(before), end + len(after))
    return not any(uuid.start() < end and start < uuid.end() for uuid in uuids)


def _among_numbers(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """As `finditer`, which is slow to pass over words."""
    for some in _NUMBERS.finditer(text):
        yield from pattern.finditer(text, max(0, some.start() - _OPENING), some.end())


def _cards(text: str, label: str) -> Iterator[Match]:
    for run in _among_numbers(_CARD_RUN, text):
        if len(run[0]) >= _CARD_DIGITS.start:
            groups, first = list(_DIGITS.finditer(text, *run.span())), 0
            while first < len(groups):
                if card := _card_at(text, label, groups, first):
                    yield card[0].start(), card[-1].end(), "".join(group[0] for group in card)
                first += len(card) or 1


def _card_at(text: str, label: str, groups: list[re.Match[str]], first: int) -> list[re.Match[str]]:
    """Beside other numbers, such as its expiry date, a card must be grouped as cards are.

    After a label, one with a wrong digit is taken too.
    """
    digits, usual, start = "", True, groups[first].start()
    found: list[re.Match[str]] = []
    for last in range(first, min(len(groups), first + _CARD_DIGITS.stop)):
        digits += groups[last][0]
        is_grouped = usual or (first, last) == (0, len(groups) - 1)
        if is_grouped and len(digits) in _CARD_DIGITS and _stands_alone(text, start, groups[last].end()):
            is_called_so = not first and _is_labelled(_CARD_LABEL, text, start, label)
            is_valid = (is_called_so or _ISSUED.fullmatch(digits)) and luhn.is_valid(digits)
            if is_valid or (is_called_so and usual and (not found or len(groups[last][0]) > 2)):
                found = groups[first : last + 1]
        usual &= len(groups[last][0]) >= 4
        if len(digits) >= _CARD_DIGITS.stop or (first and not usual):
            break
    return found


def _ibans(text: str, label: str) -> Iterator[Match]:
    for start in _IBAN_START.finditer(text):
        if (country := start[1].upper()) not in phonenumbers.SUPPORTED_REGIONS:
            continue
        number = _iban_at(text, start, _IBAN_REST.get(country))
        if number and (
            iban.is_valid(number[2], check_country=False)
            or (start[0].isalnum() and _is_labelled(_IBAN_LABEL, text, start.start(), label))
        ):
            yield number
            continue
        # With a gap after the country, any "to 12..." would be tried.
        number = _iban_at(text, start, _UNREGISTERED_REST) if start[0].isalnum() else None
        if number and mod_97_10.is_valid(number[2][4:] + number[2][:4]):
            yield number


def _iban_at(text: str, start: re.Match[str], form: re.Pattern[str] | None) -> Match | None:
    rest = form.match(text, start.end()) if form else None
    if not rest or rest[0] not in (rest[0].upper(), rest[0].lower(), rest[0].title()):  # As in base64.
        return None
    if not _stands_alone(text, start.start(), rest.end()):
        return None
    return start.start(), rest.end(), re.sub("[^0-9A-Z]", "", (start[0] + rest[0]).upper())


def _ssns(text: str, label: str) -> Iterator[Match]:
    labelled = (
        m for m in _among_numbers(_LABELLED_SSN, text) if _is_labelled(_SSN_LABEL, text, m.start(), label)
    )
    for match in (*_among_numbers(_SSN, text), *labelled):
        if _stands_alone(text, *match.span()):
            yield *match.span(), _digits(match[0])


def _phones(regions: Sequence[str], text: str, label: str) -> Iterator[Match]:
    for run in _among_numbers(_PHONE_RUN, text):
        done, limit = run.span()
        if limit - done < _PHONE_DIGITS.start:
            continue
        # A space may part the number from another one, on either side.
        for start in (done, *(later.end() for later in _LATER_PHONE.finditer(text, done, limit))):
            window = text[start : min(limit, start + 2 * _PHONE_DIGITS.stop)] + " "
            for end in reversed([start + space.start() for space in re.finditer(" ", window)]):
                if start >= done and _is_phone(regions, text, start, end, label):
                    yield start, end, _digits(text[start:end])[-_SUBSCRIBER_DIGITS:]
                    done = end


def _is_phone(regions: Sequence[str], text: str, start: int, end: int, label: str) -> bool:
    written = text[start:end]
    digits = _digits(written)
    if len(digits) not in _PHONE_DIGITS or not written[-1].isdigit() or _DATE_OR_DECIMAL.fullmatch(written):
        return False
    if not _stands_alone(text, start, end) and not _EXTENSION.match(text, end):
        return False
    if "+" in written and (number := _parse(written, None)) and phonenumbers.is_possible_number(number):
        return True
    if _PHONE_SHAPE.fullmatch(written) or _is_labelled(_PHONE_LABEL, text, start, label):
        return True
    # Bare digits are more often an order's number, unless they start with a trunk prefix.
    looks_dialled = len(digits) in _NATIONAL_DIGITS and (written != digits or digits[0] == "0")
    return looks_dialled and any(_is_national(written, region) for region in regions)


def _is_national(written: str, region: str) -> bool:
    """Whether a number is valid in a region, and is written with that region's prefix or grouping."""
    digits = _digits(written)
    if digits[0] != "0" and len(digits) not in _unprefixed_lengths(region):  # Parsing is slow.
        return False
    number = _parse(written, region)
    if number is None or not phonenumbers.is_valid_number(number):
        return False
    usual = phonenumbers.format_number(number, _NATIONAL)
    return _digits(usual) == digits and (
        digits[0] == "0" or _DIGITS.findall(usual) == _DIGITS.findall(written)
    )


@cache
def _unprefixed_lengths(region: str) -> set[int]:
    """The lengths of a region's landline and mobile numbers that are written without a leading 0."""
    kinds = (phonenumbers.PhoneNumberType.FIXED_LINE, phonenumbers.PhoneNumberType.MOBILE)
    examples = filter(None, (phonenumbers.example_number_for_type(region, kind) for kind in kinds))
    written = (_digits(phonenumbers.format_number(one, _NATIONAL)) for one in examples)
    return {len(digits) for digits in written if digits[0] != "0"}


def _parse(written: str, region: str | None) -> phonenumbers.PhoneNumber | None:
    try:
        return phonenumbers.parse(written, region)
    except phonenumbers.NumberParseException:
        return None


CARD = _detector("card", _digits_sign(_CARD_DIGITS.start), _cards, _CARD_LABEL)
IBAN = _detector(
    "iban",
    rf"(?i:{'|'.join(_IBAN_LENGTHS)}) ?\d\d(?:[ .-]?[0-9A-Za-z]{{4}}){{3}}|{_digits_sign(11)}",
    _ibans,
    _IBAN_LABEL,
)
SSN = _detector("ssn", _digits_sign(9), _ssns, _SSN_LABEL)
# A number as short as a date or an order's number is a phone's only after `+`, a bracket or a label.
_PHONE_SIGN = (
    rf"{_digits_sign(_NATIONAL_DIGITS.start)}|[+(] ?{_digits_sign(_PHONE_DIGITS.start)}"
    r"|(?i:phone|tele?fon|(?:\b|_|\\n)tel[^a-z]|mobil|cell[^a-z]|fax|whats.?app|msisdn|(?:my|contact).number"
    r"|(?:call|contact|text|reach|ring)(?:ed)?(?: \w+){0,2} (?:at|on)\b[^\d.]*\d\d|(?:call|dial)[^\w\"]*\d)"
    r"|Tel[^a-z]|(?:tel|[Cc]ell)[A-Z]"
    rf"|{'|'.join(map(sign_of, ('tél', 'Tél', '電話', '携帯', '电话', '手机', '전화', 'елефон')))}"
)


def phone_detector(regions: Sequence[str]) -> Detector:
    regions = [region.upper() for region in regions]
    if unknown := set(regions) - phonenumbers.SUPPORTED_REGIONS:
        raise UsageError(f"{PREFIX}REDACT_PHONE_REGIONS takes codes such as GB or JP, not {min(unknown)!r}.")
    return _detector("phone", _PHONE_SIGN, partial(_phones, regions), _PHONE_LABEL)
