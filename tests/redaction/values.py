"""Made-up values of each kind, and a redactor for them."""

from otel_eval_forwarder.redaction import open_redaction
from otel_eval_forwarder.settings import Settings

VALUES = {
    "email": "ada.lovelace@example.org",
    "phone": "+44 20 7946 0958",
    "card": "4111111111111111",
    "iban": "DE89370400440532013000",
    "ssn": "536-90-4399",
    "ip": "203.0.113.77",
    "secret": "sk-proj-" + "Zq7" * 14,
}
ALL = " and ".join(VALUES.values())


def redactor(redact="all", key=b"key", **settings):
    return open_redaction(Settings(redact=redact, **settings), lambda: key)


def leaked(data):
    return [value for value in VALUES.values() if value.encode() in data]
