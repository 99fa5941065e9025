"""What the pages can change: a review of a verdict, and a finding's dismissal."""

import asyncio
import hmac
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import hdrs, web
from sqlalchemy import Connection

from otel_eval_forwarder.admin.links import Links
from otel_eval_forwarder.admin.problems import problem
from otel_eval_forwarder.admin.views.request import Query
from otel_eval_forwarder.admin.worker import Worker
from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.ledger.database import Ledger, storable
from otel_eval_forwarder.redaction import Redaction
from otel_eval_forwarder.results import reviews
from otel_eval_forwarder.results.findings import dismiss_kind

T = TypeVar("T")

# A note and an answer, with up to twelve bytes for a character once it is encoded, and the other fields.
_MAX_FORM_BYTES = 25 * reviews.MAX_CHARACTERS
_EXPIRED = "Nothing was changed, since this form is not from the running sidecar. Go back, reload, and retry."


class _ReviewForm(msgspec.Struct, frozen=True):
    turn_id: str
    evaluator: str
    verdict: str
    span_id: str | None = None
    note: str | None = None
    answer: str | None = None


class _DismissalForm(msgspec.Struct, frozen=True):
    id: str
    dismissed: bool = True


@dataclass(frozen=True)
class Forms:
    """A form is posted with its page's parameters in the address, and leads back to that page."""

    ledger: Ledger
    redaction: Redaction
    pages: Worker
    clock: Callable[[], float]
    token: str

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/review", partial(self._submit, "trace", _ReviewForm, self._review)),
            web.post("/dismiss", partial(self._submit, "finding", _DismissalForm, self._dismiss)),
        ]

    async def _submit(
        self, page: str, shape: type[T], change: Callable[[Connection, T], None], request: web.Request
    ) -> web.Response:
        try:
            sent = await request.clone(client_max_size=_MAX_FORM_BYTES).post()
            fields = {k: storable(v).replace("\r\n", "\n") for k, v in sent.items() if isinstance(v, str)}
            if not hmac.compare_digest(fields.get("token", "").encode(), self.token.encode()):
                return problem(request, 403, _EXPIRED)
            form = msgspec.convert(fields, shape, strict=False)
        except (ValueError, LookupError):
            raise UsageError("The form is incomplete or unreadable, so nothing was changed.") from None
        back = Links(page, Query.of(page, dict(request.query))).here()

        def write() -> None:
            with self.ledger.write() as db:
                change(db, form)

        await asyncio.to_thread(write)
        self.pages.forget()
        return web.Response(status=303, headers={hdrs.LOCATION: back})

    def _review(self, db: Connection, form: _ReviewForm) -> None:
        reviews.review(
            db,
            form.turn_id,
            form.verdict,
            evaluator=form.evaluator,
            span_id=form.span_id,
            note=form.note,
            answer=form.answer,
            redaction=self.redaction,
            now=self.clock(),
        )

    def _dismiss(self, db: Connection, form: _DismissalForm) -> None:
        dismiss_kind(db, form.id, self.clock() if form.dismissed else None)
