"""The templates, and the filters that they use. Jinja is loaded when the first page is asked for."""

import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

import msgspec
from markupsafe import Markup, escape

from otel_eval_forwarder import __version__
from otel_eval_forwarder.admin.views import TURNS_PER_PAGE
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.model.text import shortened
from otel_eval_forwarder.results import formatting
from otel_eval_forwarder.results.review_queue import MIN_REVIEWS
from otel_eval_forwarder.results.reviews import MAX_CHARACTERS, text_hash
from otel_eval_forwarder.settings import PREFIX
from otel_eval_forwarder.turns.agents import split_version
from otel_eval_forwarder.turns.values import leniently

if TYPE_CHECKING:
    from jinja2 import Environment

_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_ONE_LINE = 60  # JSON of up to this many characters is not indented.
_MAX_FORMATTED = 100_000  # Longer JSON is shown as it is, since indenting multiplies its size.
_BLOCK = 3000
# A block ends at its last line break, or else at its last space, or else anywhere.
_BLOCKS = re.compile(rf".{{1,{_BLOCK}}}\Z|.{{1,{_BLOCK}}}\n|.{{1,{_BLOCK}}} |.{{1,{_BLOCK}}}", re.DOTALL)


def render(template: str, **values: object) -> bytes:
    return _templates().get_template(f"{template}.html").render(**values).encode()


def _with_code(text: str) -> Markup:
    """Marks up as code what the product's messages put in backticks."""
    return _wrapped(re.split(r"`([^`]+)`", text), Markup("<code>{}</code>").format)


def _as_json(text: str) -> str:
    """Indents JSON, and gives each string its own writing direction. Other text stays as it is."""
    if len(text) > _MAX_FORMATTED or isinstance(leniently(text), str):  # Also if it nests too deep.
        return text
    try:
        indented = msgspec.json.format(text, indent=2 if len(text) > _ONE_LINE else 0)
        return _wrapped(_JSON_STRING.split(indented), _json_string)
    except msgspec.DecodeError:
        return text


def _json_string(escaped: str) -> Markup:
    """Shows a string as it reads, with no escapes. Each of its lines has its own writing direction."""
    lines = msgspec.json.decode(f'"{escaped}"', type=str).split("\n")
    return Markup('"<bdi>{}</bdi>"').format(Markup("</bdi>\n<bdi>").join(map(_in_blocks, lines)))


def _in_blocks(text: str) -> str:
    """Splits a long text into blocks, of which a browser lays out only those in view.

    Its time to lay out one paragraph grows faster than the paragraph's length.
    """
    if len(text) <= _BLOCK:
        return text
    return Markup().join(map(Markup('<span class="block">{}</span>').format, _BLOCKS.findall(text)))


def _wrapped(pieces: list[str], wrap: Callable[[str], Markup]) -> Markup:
    """Escapes all the pieces, and wraps every second one."""
    return Markup().join(wrap(piece) if i % 2 else escape(piece) for i, piece in enumerate(pieces))


def _is_web_address(url: str | None) -> bool:
    """Only HTTP addresses become links, since another scheme could run a script."""
    return (url or "").lower().startswith(("https://", "http://"))


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(
        version=__version__,
        prefix=PREFIX,
        figure_names=formatting.FIGURES,
        interval=formatting.interval,
        longest_note=MAX_CHARACTERS,
        min_reviews=MIN_REVIEWS,
        turns_per_page=TURNS_PER_PAGE,
    )
    templates.filters.update(
        percent=formatting.percent,
        points=formatting.points,
        figure=formatting.figure,
        number=formatting.number,
        counted=formatting.counted,
        when=formatting.when,
        roughly=lambda amount: f"~{float(f'{amount:.2g}'):,.0f}" if amount >= 1 else "<1",
        with_code=_with_code,
        as_json=_as_json,
        in_blocks=_in_blocks,
        shortened=shortened,
        marked=lambda pieces: _wrapped(pieces, Markup("<mark>{}</mark>").format),
        text_hash=text_hash,
        split_version=split_version,
        meaning=lambda outcome: Outcome(outcome).meaning,
        share=lambda share: f"{100 * max(0, min(1, share)):.2f}%",  # A length in a drawing.
    )
    templates.tests["web_address"] = _is_web_address
    return templates
