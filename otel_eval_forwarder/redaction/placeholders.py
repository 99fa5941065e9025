"""What stands in for a masked value, such as `[EMAIL_4kqzmtab]`."""

import hashlib
import re
from collections import Counter
from string import ascii_lowercase

_LETTERS = 7
PLACEHOLDER = re.compile(rf"\[([A-Z][A-Z0-9_]*)_[0-9][a-z]{{{_LETTERS}}}\]")
BLANK = "\0"
"""What detectors see in place of each character of a placeholder."""
_LETTER_OF_BYTE = (ascii_lowercase * 10)[:256].encode()


def masked_in(bundle: bytes) -> dict[str, int]:
    """Count the different masked values of each kind."""
    found = {match[0]: match[1].lower() for match in PLACEHOLDER.finditer(bundle.decode(errors="replace"))}
    return dict(Counter(found.values()))


class Placeholders:
    """Makes placeholders from a secret key and a trace's ID, so a guess in another trace confirms nothing."""

    def __init__(self, key: bytes) -> None:
        self._keyed = hashlib.blake2b(key=hashlib.blake2b(key).digest(), digest_size=1 + _LETTERS)

    def of(self, kind: str, value: str) -> str:
        """The placeholder of a value outside any trace."""
        return self._make(kind.upper(), value.encode())

    def in_trace(self, masked: str, trace_id: bytes) -> str:
        """Rewrite a text that was masked outside any trace as it would have been masked in this one."""
        if not trace_id:
            return masked
        return PLACEHOLDER.sub(lambda match: self._make(match[1], trace_id + match[0].encode()), masked)

    def _make(self, name: str, data: bytes) -> str:
        # The digit makes it an ID to the sampler, which would otherwise see a rare word.
        (hasher := self._keyed.copy()).update(data)
        digest = hasher.digest()
        return f"[{name}_{digest[0] % 10}{digest[1:].translate(_LETTER_OF_BYTE).decode()}]"
