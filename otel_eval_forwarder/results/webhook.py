"""Sends alerts to an incoming webhook of Slack's or Teams'.

An alert is marked as sent only after the webhook has answered. Neither service takes an idempotency key, so
one whose answer is lost can arrive twice.
"""

import html
import logging
import random
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import msgspec
from sqlalchemy import select

from otel_eval_forwarder.http_client import HttpClient, NoReplyError
from otel_eval_forwarder.ledger.alerts import Alert, claim_alert, set_due, waiting_alerts
from otel_eval_forwarder.ledger.database import Ledger
from otel_eval_forwarder.ledger.tables.findings import findings
from otel_eval_forwarder.metrics import Metrics
from otel_eval_forwarder.retry import RetryGate
from otel_eval_forwarder.settings import PREFIX, Settings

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
                label = db.scalar(select(findings.c.label).where(findings.c.id == alert.finding_id))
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
