"""The routes that browsers use: each view as a page and as JSON, downloads, and forms."""

import asyncio
import hmac
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from typing import Annotated, TypeVar

import msgspec
from aiohttp import hdrs, web
from sqlalchemy import Connection

from otel_eval_forwarder.admin import views
from otel_eval_forwarder.admin.access import error_reply, status_of
from otel_eval_forwarder.admin.query import Links, PageRequest, Query, path_of
from otel_eval_forwarder.admin.rendering import render
from otel_eval_forwarder.admin.views import Overview
from otel_eval_forwarder.admin.worker import CachingWorker
from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.judging.evaluators import rubrics_problem
from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.database import Ledger, storable
from otel_eval_forwarder.ledger.findings import dismiss
from otel_eval_forwarder.ledger.judges import current_fault
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.redaction import Redaction
from otel_eval_forwarder.results import dataset, reviews
from otel_eval_forwarder.results.findings import finding_by_id
from otel_eval_forwarder.results.scope import NotFoundError, Scope, moment
from otel_eval_forwarder.settings import Settings

T = TypeVar("T")

# A page's template and its JSON route get the same value from its view.
VIEWS: Mapping[str, Callable[[PageRequest], msgspec.Struct]] = {
    "overview": views.overview_view,
    "findings": views.findings_view,
    "finding": views.finding_view,
    "agent": views.agent_view,
    "compare": views.comparison_view,
    "window": views.window_view,
    "budget": views.budget_view,
    "trace": views.trace_view,
    "queue": views.queue_view,
}
_ASSETS = {"style.css": "text/css", "script.js": "text/javascript", "icon.svg": "image/svg+xml"}
_FINDING_ID = re.compile("[0-9a-fA-F]{10}")  # The box in the header takes one too.
_ROW_FORMATS = ("agent", "evaluation", "chat")
_MAX_REUSED_BYTES = 2**20  # A conversation is shown whole, and can take many megabytes.
# A note and an answer, with up to twelve bytes for a character once it is encoded, and the other fields.
_MAX_FORM_BYTES = 25 * reviews.MAX_CHARACTERS
_REPEATED_FIELDS = ("asked", "fails")
_EXPIRED = "Nothing was changed, since this form is not from the running sidecar. Go back, reload, and retry."


@dataclass(frozen=True)
class _PreparedPage:
    status: int
    body: bytes
    reusable: bool
    """False for an error, and for a page whose reader is waiting for it to change."""


@dataclass(frozen=True)
class Pages:
    settings: Settings
    ledger: Ledger
    metrics: Metrics
    worker: CachingWorker
    clock: Callable[[], float]
    form_token: str

    def routes(self) -> list[web.RouteDef]:
        views = {f"/{path_of(name)}": partial(self._serve, name, False) for name in VIEWS}
        views |= {f"/api/{name}": partial(self._serve, name, True) for name in VIEWS}
        return [
            *(web.get(path, handler) for path, handler in views.items()),
            *(web.get(f"{path}/", _drop_slash) for path in views if path != "/"),
            *(web.get(f"/{name}", partial(_serve_asset, name)) for name in _ASSETS),
            web.get("/dataset", self._download, allow_head=False),
        ]

    async def _serve(self, name: str, as_json: bool, request: web.Request) -> web.Response:
        given = {key: storable(value) for key, value in request.query.items() if value}
        if name == "trace" and not as_json and _FINDING_ID.fullmatch(pasted := given.get("id", "").strip()):
            return web.Response(
                status=303,
                headers={hdrs.LOCATION: Links(name, Query.of(name, given)).to("finding", id=pasted)},
            )
        key = (name, as_json, *sorted(given.items()))
        page = await self.worker.run(key, partial(self._prepare, name, as_json, given))
        if not page.reusable or len(page.body) > _MAX_REUSED_BYTES:
            self.worker.drop(key)
        content_type = "application/json" if as_json else "text/html"
        return web.Response(status=page.status, body=page.body, content_type=content_type, charset="utf-8")

    def _prepare(self, name: str, as_json: bool, given: Mapping[str, str]) -> _PreparedPage:
        now, query, notices = self.clock(), Query(), dict[str, str | None](paused=None, judge_fault=None)
        try:
            with self.ledger.read() as db:
                paused, fault = spending.current_pause(db), current_fault(db, now)
                notices = {
                    "paused": paused.note if paused else None,
                    "judge_fault": fault.text if fault else None,
                }
                query = Query.of(name, given)
                view = VIEWS[name](PageRequest(db, self.settings, self.metrics, query, now))
        except ForwarderError as error:
            status = status_of(error)
            if as_json:
                return _PreparedPage(status, msgspec.json.encode({"error": str(error)}), reusable=False)
            body = self._render("error", Links(name, query), now, error=str(error), status=status, **notices)
            return _PreparedPage(status, body, reusable=False)
        if as_json:
            caveats = {"dry_run": not self.settings.sending, "banner": self.settings.page_banner}
            body = msgspec.json.encode(caveats | notices | msgspec.structs.asdict(view))
        else:
            body = self._render(name, Links(name, query), now, view=view, **notices)
        return _PreparedPage(200, body, reusable=not isinstance(view, Overview) or view.is_set_up)

    def _render(self, name: str, links: Links, now: float, **values: object) -> bytes:
        return render(
            name,
            name=name,
            links=links,
            query=links.query,
            now=moment(now),
            rubrics_problem=rubrics_problem(self.settings),
            settings=self.settings,
            form_token=self.form_token,
            **values,
        )

    async def _download(self, request: web.Request) -> web.StreamResponse:
        row_format = request.query.get("format", _ROW_FORMATS[0])
        if row_format not in _ROW_FORMATS:
            raise UsageError(f"The formats are {', '.join(_ROW_FORMATS)}.")
        finding_id, scope, turn_ids = await asyncio.to_thread(
            self._examples, storable(request.query.get("id", ""))
        )
        rows = dataset.exported(self.ledger, turn_ids, row_format, scope)
        if not (row := await asyncio.to_thread(next, rows, None)):
            raise NotFoundError(
                "None of this finding's examples is left: they were purged, or have aged out."
            )
        reply = web.StreamResponse()
        reply.content_type = "application/jsonl"
        reply.headers[hdrs.CONTENT_DISPOSITION] = (
            f'attachment; filename="finding-{finding_id}-{row_format}.jsonl"'
        )
        await reply.prepare(request)
        while row:
            await reply.write(msgspec.json.encode(row) + b"\n")
            row = await asyncio.to_thread(next, rows, None)
        return reply

    def _examples(self, given: str) -> tuple[str, Scope, list[str]]:
        with self.ledger.read() as db:
            finding = finding_by_id(db, given)
            scope = Scope(level=finding.level)
            return finding.id, scope, dataset.matching(db, scope, finding=finding.id)


async def _drop_slash(request: web.Request) -> web.Response:
    address = f"../{request.rel_url.parts[-2]}?{request.rel_url.raw_query_string}"
    return web.Response(status=308, headers={hdrs.LOCATION: address.removesuffix("?")})


async def _serve_asset(name: str, _: web.Request) -> web.Response:
    return web.Response(body=_asset(name), content_type=_ASSETS[name], charset="utf-8")


@cache
def _asset(name: str) -> bytes:
    return files(__package__).joinpath("static", name).read_bytes()


class _RemarksForm(msgspec.Struct, frozen=True, kw_only=True):
    turn_id: str
    note: str | None = None
    answer: str | None = None
    note_shown: str = ""
    answer_shown: str = ""

    @property
    def remarks(self) -> reviews.Remarks:
        return reviews.Remarks(
            note=self.note, answer=self.answer, note_shown=self.note_shown, answer_shown=self.answer_shown
        )


class _ReviewForm(_RemarksForm, frozen=True, kw_only=True):
    evaluator: str
    verdict: str
    span_id: str | None = None


class _QueueForm(_RemarksForm, frozen=True, kw_only=True):
    asked: list[str]
    fails: list[str]
    at_random: bool = False


class _PauseForm(msgspec.Struct, frozen=True):
    paused: bool
    reason: Annotated[str, msgspec.Meta(max_length=500)] = ""


class _DismissalForm(msgspec.Struct, frozen=True):
    id: str
    dismissed: bool = True


@dataclass(frozen=True)
class Forms:
    """A form is posted with its page's parameters in the address, and leads back to that page."""

    ledger: Ledger
    redaction: Redaction
    pages: CachingWorker
    clock: Callable[[], float]
    token: str

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/review", partial(self._submit, "trace", _ReviewForm, self._review)),
            web.post("/verdict", partial(self._submit, "queue", _QueueForm, self._review_blind)),
            web.post("/spending", partial(self._submit, "budget", _PauseForm, self._set_pause)),
            web.post("/dismiss", partial(self._submit, "finding", _DismissalForm, self._dismiss)),
        ]

    async def _submit(
        self, page: str, shape: type[T], change: Callable[[Connection, T], None], request: web.Request
    ) -> web.Response:
        try:
            sent = await request.clone(client_max_size=_MAX_FORM_BYTES).post()
            fields = {k: storable(v).replace("\r\n", "\n") for k, v in sent.items() if isinstance(v, str)}
            if not hmac.compare_digest(fields.get("token", "").encode(), self.token.encode()):
                return error_reply(request, 403, _EXPIRED)
            repeated = {name: sent.getall(name, []) for name in _REPEATED_FIELDS}
            form = msgspec.convert({**fields, **repeated}, shape, strict=False)
        except (ValueError, LookupError):
            raise UsageError("The form is incomplete or unreadable, so nothing was changed.") from None
        back = Links(page, Query.of(page, dict(request.query))).here()

        def write() -> None:
            with self.ledger.write() as db:
                change(db, form)

        await asyncio.to_thread(write)
        self.pages.clear()
        return web.Response(status=303, headers={hdrs.LOCATION: back})

    def _review(self, db: Connection, form: _ReviewForm) -> None:
        reviews.review(
            db,
            form.turn_id,
            form.verdict,
            evaluator=form.evaluator,
            span_id=form.span_id,
            remarks=form.remarks,
            redaction=self.redaction,
            now=self.clock(),
        )

    def _review_blind(self, db: Connection, form: _QueueForm) -> None:
        reviews.review_blind(
            db,
            form.turn_id,
            form.asked,
            form.fails,
            at_random=form.at_random,
            remarks=form.remarks,
            redaction=self.redaction,
            now=self.clock(),
        )

    def _set_pause(self, db: Connection, form: _PauseForm) -> None:
        if form.paused:
            spending.pause(db, " ".join(form.reason.split()), self.clock())
        else:
            spending.resume(db, self.clock(), discard=False)

    def _dismiss(self, db: Connection, form: _DismissalForm) -> None:
        dismiss(db, finding_by_id(db, form.id).id, self.clock() if form.dismissed else None)
