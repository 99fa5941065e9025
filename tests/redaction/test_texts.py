import json
import re
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_eval_forwarder.redaction.placeholders import PLACEHOLDER
from otel_eval_forwarder.sampling.tokens import tokenize
from tests.redaction.values import ALL, VALUES, leaked, redactor

mask = redactor().text


def kinds(text):
    return PLACEHOLDER.sub(r"<\1>", mask(text))


def full_width(text):
    return "".join("\u3000" if c == " " else chr(ord(c) + 0xFEE0) for c in text)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Mail ADA+x@Example.co.uk.", "Mail <EMAIL>."),
        ("o'brien@example.ie, b'josé@example.es'", "<EMAIL>, b'<EMAIL>'"),
        ("メールはtaro@example.jpです", "メールは<EMAIL>です"),
        ("カードは4111-1111-1111-1111です", "カードは<CARD>です"),
        ("4111 1111 1111 1111 12/28 123", "<CARD> 12/28 123"),
        ("no. 7 3782 822463 10005", "no. 7 <CARD>"),
        ("501800000009 or 6759000000000000005", "<CARD> or <CARD>"),
        ("4111.1111.1111.1111, 41 11 11 11 11 11 11 11", "<CARD>, <CARD>"),
        ("4111\u00a01111 \u2013 1111\u200b1111", "<CARD>"),
        ("My card number is 4532 1234 5678 9012 12/28", "My card number is <CARD> 12/28"),
        ("card: 123456789015, or 8171999927660000", "card: <CARD>, or <CARD>"),
        ("mc'donald@example.ie, r&d#1@example.org", "<EMAIL>, <EMAIL>"),
        ("IBAN GB12ABCD12345698765432 or Gb82West12345698765432", "IBAN <IBAN> or <IBAN>"),
        ("666.12.3456, SSN: 536 904 399", "<SSN>, SSN: <SSN>"),
        ("123 456 7890; (01234) 56789; 0049 30 1234567", "<PHONE>; <PHONE>; <PHONE>"),
        ("LIKE '%4111111111111111%'", "LIKE '%<CARD>%'"),
        ("to gb82 west 1234 5698 7654 32 today", "to <IBAN> today"),
        ("IBAN:NL91-ABNA-0417-1643-00", "IBAN:<IBAN>"),
        ("(DZ58 0002 1000 0111 3000 0005 70), (536-90-4399)", "(<IBAN>), (<SSN>)"),
        ("536 90 4399 and 078-05-1120", "<SSN> and <SSN>"),
        ("My SSN is 536904399", "My SSN is <SSN>"),
        ("10.0.0.1:8080, [2001:DB8::1]:443, ::ffff:10.0.0.1.", "<IP>:8080, [<IP>]:443, <IP>."),
        ("from 12:ab:0:4:5:6:7:8: refused", "from <IP>: refused"),
        ("(415) 555-0132 or 415.555.0132", "<PHONE> or <PHONE>"),
        ("+14155550132 10 times", "<PHONE> 10 times"),
        ("番号は090-1234-5678です", "番号は<PHONE>です"),
        ("020 7946 0958, phone: 5550132", "<PHONE>, phone: <PHONE>"),
        ("key=AKIA" + "IOSFODNN7EXAMPLE ghp_" + "a1" * 18, "key=<SECRET> <SECRET>"),
        ("Authorization: Bearer abcdefgh12345678.x", "Authorization: Bearer <SECRET>"),
        ("postgres://app:hunter2@db/x", "postgres://app:<SECRET>@db/x"),
        ("my password is hunter2. api_key='a b'", "my password is <SECRET>. api_key='<SECRET>'"),
        ("-----BEGIN RSA PRIVATE KEY-----\nMII\nab==\n-----END RSA PRIVATE KEY----- ok", "<SECRET> ok"),
        ('{"cut": "line\\nada@example.org\\n\\u30ab4111', '{"cut": "line\\n<EMAIL>\\n\\u30ab4111'),
        (
            '{"card": 4111111111111111, "homePhone": ["5550132"], "ssn": 536904399, "password": "a\\"b"}',
            '{"card": "<CARD>", "homePhone": ["<PHONE>"], "ssn": "<SSN>", "password": "<SECRET>"}',
        ),
        ('{"ada@example.org": "password: ", "b": "c"}', '{"<EMAIL>": "password: ", "b": "c"}'),
    ],
)
def test_values_are_found_as_people_write_them(text, masked):
    assert kinds(text) == masked


@pytest.mark.parametrize(
    "text",
    [
        "1790000000003 ms, 1790000000000000005 ns, 20261226120001, 2026-12-26 12:00:01 or 01.02.2026 10:30",
        "0.4111111111111111 and 4111111111111111.5 and +1234567.89, or 404 + 202 + 148 + 114",
        "0e2f1c3a-77aa-4bcd-8def-501800000009 and ab4111111111111111cd",
        "order 4111111111111112, 536904399 or 4155550132",
        "My card was charged for order 4111111111111112 on 01-02-2026, at 09-30 or GB12ABCD12345698765432",
        "version 1.2.3.4, v10.0.0.1, Chrome/120.0.0.0, 1.3.6.1.4.1, 999.1.1.1",
        "a[1::2], std::bad_cast, 12:30:45 and 00:1a:2b:3c:4d:5e",
        "logo@2x.png, react@18.2.0 and @ada.lovelace",
        "My password is wrong, and the task-management-system-for-teams costs 1 234 567 890.",
        '{"duration_ns": 501800000009, "token": "Hi", "password": {"type": "string"}, "max_tokens": 5}',
    ],
)
def test_look_alikes_stay(text):
    assert mask(text) == text


@pytest.mark.parametrize("kind", VALUES)
def test_a_value_has_one_placeholder_however_it_is_disguised(kind):
    value = VALUES[kind]
    escaped = "".join(rf"\u{ord(c):04x}" for c in value)
    forms = [
        value,
        quote(value, safe=""),
        full_width(value),
        escaped,
        json.dumps(f"は{full_width(value)}です"),
    ]
    assert len({re.search(rf"\[{kind.upper()}_\w+\]", mask(form))[0] for form in forms}) == 1
    assert redactor(kind).text(value) == mask(value)
    assert redactor([other for other in ("email", "ip") if other != kind]).text(value) == value


def test_a_placeholder_depends_on_the_value_the_trace_and_the_key():
    assert mask("Ada@Example.org", b"1") == mask("ada@example.org", b"1")
    assert mask("+44 20 7946 0958") == mask("020 7946 0958")
    others = mask("bob@example.org", b"1"), mask("ada@example.org", b"2")
    assert mask("ada@example.org", b"1") not in (
        *others,
        redactor(key=b"other").text("ada@example.org", b"1"),
    )


def test_the_sampler_sees_no_words_in_placeholders():
    assert not len(tokenize([mask(value) for value in VALUES.values()]).hashes)


_TEXTS = st.lists(st.sampled_from([*VALUES.values(), "\n", '"', "\\", "'", "日本", "😀", "password:", "{"]))
_JSON = st.recursive(
    _TEXTS.map(" ; ".join) | st.just(4111111111111111) | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "b"]), inner)
        | st.tuples(inner, st.booleans()).map(lambda pair: json.dumps([pair[0]], ensure_ascii=pair[1]))
    ),
    max_leaves=6,
)


def shape(value):
    if isinstance(value, str) and value.startswith("[") and not PLACEHOLDER.match(value):
        return "nested", shape(json.loads(value))
    if isinstance(value, dict):
        return {key: shape(one) for key, one in value.items()}
    return list(map(shape, value)) if isinstance(value, list) else None


@given(_JSON)
def test_nested_json_keeps_its_shape_and_loses_its_values(value):
    masked = mask(json.dumps([value]))
    assert not leaked(masked.encode())
    assert shape(json.loads(masked)) == shape([value])
    assert mask(masked) == masked


@pytest.mark.parametrize(
    "unit", ["1 ", "4111 ", "a@", "a.", "\\", "1:", "sk-", "eyJ-", "[", "%25", "pwd='", "de89"]
)
def test_a_long_run_of_near_misses_hides_nothing(unit):
    assert not leaked(mask(f"{unit * 2_000}\n; {ALL}").encode())
