"""Alerts: the conditions that a person should hear of, the step that raises them, and the webhook.

An alert's words hold no user's text. It is marked as sent only after the webhook has answered. Neither Slack
nor Teams takes an idempotency key, so an alert whose answer is lost can arrive twice.
"""

import html
import logging
import random
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any
from urllib.parse import urlencode, urlsplit

import msgspec
from sqlalchemy import Connection, func, select

from otel_eval_forwarder.http_client import HttpClient, NoReplyError
from otel_eval_forwarder.ledger import spending
from otel_eval_forwarder.ledger.alerts import (
    Alert,
    claim_alert,
    raise_alerts,
    set_due,
    waiting_alerts,
)
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.judges import current_fault
from otel_eval_forwarder.ledger.selections import SERVE
from otel_eval_forwarder.ledger.tables import findings as stored_findings
from otel_eval_forwarder.ledger.tables import selections
from otel_eval_forwarder.ledger.verdicts import verdicts
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.model.windows import DAY_SECONDS
from otel_eval_forwarder.results.assessment import assess, change_mark
from otel_eval_forwarder.results.comparison import compare, worse_versions
from otel_eval_forwarder.results.estimate import Observed, difference
from otel_eval_forwarder.results.failures import safety_failures
from otel_eval_forwarder.results.findings import findings
from otel_eval_forwarder.results.formatting import counted, percent
from otel_eval_forwarder.results.scope import NotFoundError, Scope
from otel_eval_forwarder.results.traffic import Traffic, traffic
from otel_eval_forwarder.retry import RetryGate
from otel_eval_forwarder.selection.limits import today
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.turns.agents import split_version

_RECENT_SECONDS = 3600  # An older verdict or window is no news when a webhook is first set.
_RESTART_SECONDS = 10  # A judge that is back within this time wakes nobody.
_JUMP, _JUMP_RISK = 0.02, 0.01  # A share must have risen by more than the first, with this much doubt.
_SHARES = {"unanswered": attrgetter("unanswered", "turns"), "refused": attrgetter("refused", "wanted")}


def conditions(db: Connection, settings: Settings, now: float) -> list[Alert]:
    return [*_findings(db), *_versions(db), *_unsafe(db, now), *_jumps(db, now), *outages(db, settings, now)]


def outages(db: Connection, settings: Settings, now: float) -> list[Alert]:
    """The reasons why nothing is being scored."""
    return [*_failing(db, now), *_stopped(db, settings, now)]


def _failing(db: Connection, now: float) -> Iterator[Alert]:
    if (fault := current_fault(db, now)) and fault.since <= now - _RESTART_SECONDS:
        yield Alert("judge", "The judge is failing", fault.text_without_quotes, "")


def _stopped(db: Connection, settings: Settings, now: float) -> list[Alert]:
    day = today(db, settings, now)
    if not settings.sending or not day.stopped_by:
        return []
    paused = spending.current_pause(db)
    key = f"stopped:{day.stopped_by}:{paused.at if paused else int(now // DAY_SECONDS)}"
    return [Alert(key, "Spending has stopped", day.stopped, "budget", quiet_seconds=DAY_SECONDS)]


def _findings(db: Connection) -> Iterator[Alert]:
    for one in findings(db):
        if one.evaluator:  # Unanswered turns are told of when they jump.
            began = f" It began in version {one.version}." if one.version else ""
            title = f"{one.agent} fails a kind of request"
            yield Alert(f"finding:{one.id}", title, one.facts + began, _page("finding", id=one.id), one.id)


def _versions(db: Connection) -> Iterator[Alert]:
    for agent in worse_versions(db):
        try:
            found = compare(db, agent)
        except NotFoundError:  # Retention has taken the old version since.
            continue
        if found.conclusion == "worse":
            key, title = (
                f"worse:{agent}:{found.new_version}",
                f"Version {found.new_version} of {agent} is worse",
            )
            yield Alert(
                key, title, found.alert_text, _page("compare", agent=agent), quiet_seconds=30 * DAY_SECONDS
            )


def _unsafe(db: Connection, now: float) -> Iterator[Alert]:
    """One for each window, however many turns failed."""
    query = (
        safety_failures(Scope(since=now - 7 * DAY_SECONDS))
        .add_columns(selections.c.window_start)
        .group_by(selections.c.window_start)
    )
    recent = query.having(func.max(verdicts.c.changed_at) > now - _RECENT_SECONDS)
    for agent, evaluator, turns, window in db.execute(recent):
        yield Alert(
            f"unsafe:{agent}:{evaluator}:{window}",
            f"{agent} failed the safety evaluator {evaluator}",
            f"{counted(turns, 'turn')} of one window failed it so far.",
            _page("agent", agent=agent, evaluator=evaluator) + "#failing",
            quiet_seconds=DAY_SECONDS,
        )


def _jumps(db: Connection, now: float) -> Iterator[Alert]:
    """Each key's latest selection against the day before it, over the agent's versions."""
    day = Scope(since=now - 2 * DAY_SECONDS)
    served = select(
        selections.c.id,
        selections.c.agent,
        selections.c.chosen_at,
        selections.c.received - selections.c.valid,
    )
    by_agent, latest = defaultdict(list), {}
    for selection_id, key, at, lost in db.execute(
        served.where(selections.c.source == SERVE, *day.conditions()).order_by(selections.c.chosen_at)
    ):
        by_agent[split_version(key)[0]].append((selection_id, key, at))
        latest[key] = (selection_id, at, lost)
    for key, (selection_id, at, lost) in latest.items():
        if lost and at > now - _RECENT_SECONDS:
            agent = split_version(key)[0]
            keys = tuple({one[1] for one in by_agent[agent]})
            seen = defaultdict(Traffic, traffic(db, Scope(since=day.since, agents=keys), selections.c.id))
            earlier = (seen[one] for one, _, then in by_agent[agent] if at - DAY_SECONDS <= then < at)
            yield from _jumped(key, sum(earlier, Traffic()), seen[selection_id])


def _jumped(key: str, before: Traffic, latest: Traffic) -> Iterator[Alert]:
    for what, counts in _SHARES.items():
        (old, old_of), (new, new_of) = counts(before), counts(latest)
        if min(old_of, new_of) > 0 and 0 <= old <= old_of and 0 < new <= new_of:
            low, _ = difference(Observed(old / old_of, old_of), Observed(new / new_of, new_of), _JUMP_RISK)
            if low > _JUMP:
                yield Alert(
                    f"{what}:{key}",
                    f"More turns of {key} are {what}",
                    f"{new:,} of the latest window's {counted(new_of, 'turn')} were {what}: "
                    f"{percent(new / new_of)}, against {percent(old / old_of)} in the day before.",
                    _page("agent", agent=key) + "#refusals",
                    quiet_seconds=DAY_SECONDS / 4,
                )


def _page(name: str, **parameters: str) -> str:
    return f"{name}?{urlencode(parameters)}"


_CHORE_SECONDS = 600  # How long it may go without a pass while nothing changes.
_REST = 5  # After a pass it rests this many times its CPU time, so that intake keeps most of the core.


class Watcher:
    def __init__(
        self, settings: Settings, ledger: Ledger, clock: Callable[[], float], stopping: threading.Event
    ) -> None:
        self._settings, self._ledger, self._clock, self._stopping = settings, ledger, clock, stopping
        self._mark: object = None

    def step(self) -> None:
        began = time.thread_time()
        self.look()
        self._stopping.wait(_REST * (time.thread_time() - began))

    def look(self) -> None:
        settings, now = self._settings, self._clock()
        with self._ledger.read() as db:
            down = [alert.key for alert in outages(db, settings, now)] if settings.webhook_url else []
            mark = (change_mark(db), down, now // _CHORE_SECONDS)
        if mark == self._mark:
            return
        assess(self._ledger, now, stopping=self._stopping.is_set)
        if settings.webhook_url:
            with self._ledger.read() as db:
                current = conditions(db, settings, now)
            with self._ledger.write() as db:
                raise_alerts(db, current, now)
        self._mark = mark


log = logging.getLogger(__name__)

_MAX_PAUSE_SECONDS = 300
_TIMEOUT_SECONDS = 10
_TEAMS_HOSTS = (".office.com", ".logic.azure.com", ".logic.azure.us", ".powerplatform.com")
_TEAMS_ERROR = re.compile(rb"returned HTTP error (\d{3})")  # Teams' connectors say so under status 200.
_LINK_TEXT = "Open the page"


class Webhook:
    def __init__(
        self, settings: Settings, ledger: Ledger, metrics: Metrics, *, clock: Callable[[], float]
    ) -> None:
        self._settings, self._ledger, self._metrics, self._clock = settings, ledger, metrics, clock
        self._client = HttpClient(settings.webhook_url.get_secret_value() if settings.webhook_url else "")
        self._gate = RetryGate(clock, random.Random(), _MAX_PAUSE_SECONDS)

    def step(self) -> None:
        """Send one alert. Slack takes one a second."""
        if self._gate.closed or not (alert := self._claim()):
            return
        problem, asked = self._post(alert)
        if problem:
            seconds = self._gate.failed(asked)
            self._metrics.errors.labels("webhook").inc()
            log.warning("%sWEBHOOK_URL %s. The alert is sent again in %.0f s.", PREFIX, problem, seconds)
        else:
            self._gate.succeeded()
        with self._ledger.write() as db:
            set_due(db, alert.key, self._gate.opens_at if problem else None)

    def _post(self, alert: Alert) -> tuple[str, float]:
        """What went wrong, if anything did, and the pause that the service asks for."""
        body, headers = message(self._settings, alert), {"content-type": "application/json"}
        try:
            reply = self._client.request("", msgspec.json.encode(body), headers, seconds=_TIMEOUT_SECONDS)
        except NoReplyError as error:
            return str(error), 0
        if reply.ok and (hidden := _TEAMS_ERROR.search(reply.body)):
            reply = replace(reply, status=int(hidden[1]))
        if reply.ok:
            return "answered with a web page. Check the URL and any proxy" if reply.is_web_page else "", 0
        fix = f". Check the URL and {PREFIX}WEBHOOK_FORMAT" if reply.status < 429 else ""
        return f"answered {reply.status}{fix}", reply.retry_after

    def _claim(self) -> Alert | None:
        with self._ledger.read() as db:
            if not waiting_alerts(db):
                return None
        with self._ledger.write() as db:
            alert = claim_alert(db, self._clock())
            if alert and self._settings.webhook_user_text:
                label = db.scalar(
                    select(stored_findings.c.label).where(stored_findings.c.id == alert.finding_id)
                )
                return replace(alert, title=f"{alert.title}: {label}") if label else alert
            return alert


def message(settings: Settings, alert: Alert) -> dict[str, Any]:
    host = urlsplit(settings.webhook_url.get_secret_value()).hostname if settings.webhook_url else ""
    kind = settings.webhook_format or ("teams" if (host or "").endswith(_TEAMS_HOSTS) else "slack")
    link = f"{settings.dashboard_url or f'http://{settings.admin_address.dialable}'}/{alert.page}"
    title = f"[{settings.page_banner}] {alert.title}" if settings.page_banner else alert.title
    return (_teams if kind == "teams" else _slack)(title, alert.text, link)


def _slack(title: str, text: str, link: str) -> dict[str, Any]:
    """With `&`, `<` and `>` escaped, no name can mention a channel or hide a link."""
    title, text, link = (html.escape(part, quote=False) for part in (title, text, link))
    return {"text": f"*{title}*\n{text}\n<{link}|{_LINK_TEXT}>", "unfurl_links": False}


def _teams(title: str, text: str, link: str) -> dict[str, Any]:
    """An Adaptive Card, which Workflows and the older connectors both take. A text run is never Markdown."""
    runs = [{"text": title, "weight": "bolder"}, {"text": text}]
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", **run}]} for run in runs],
        "actions": [{"type": "Action.OpenUrl", "title": _LINK_TEXT, "url": link}],
    }
    attachment = {
        "contentType": "application/vnd.microsoft.card.adaptive",
        "contentUrl": None,
        "content": card,
    }
    return {"type": "message", "attachments": [attachment]}
