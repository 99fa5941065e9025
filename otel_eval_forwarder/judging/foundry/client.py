"""Foundry's evals API, and the only module that uses `openai`.

The SDK's retries are off, because they repeat a POST whose reply was lost and so bill twice. Routes
are called by path, so that they outlast the typed `evals` methods, which `openai` has deprecated. The SDKs
take a second to import, so that waits for the first request.
"""

import json
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.judging.foundry import advice
from otel_eval_forwarder.judging.foundry.definitions import Eval
from otel_eval_forwarder.judging.foundry.replies import (
    FINGERPRINT,
    EvalRun,
    OutputItem,
    error_text,
    read_item,
    read_run,
)
from otel_eval_forwarder.judging.judge import Cause, JudgeError
from otel_eval_forwarder.retry import retry_after
from otel_eval_forwarder.settings import Settings

if TYPE_CHECKING:
    from openai import OpenAI

    from otel_eval_forwarder.judging.foundry.credential import Credential

SCOPE = "https://ai.azure.com/.default"
_API_VERSION = {"api-version": "v1"}
_PREVIEW = {"Foundry-Features": "Evaluations=V1Preview"}  # Custom evaluators ask for it.
_CONNECT_SECONDS = 5
_TOKEN_MARGIN_SECONDS = 300  # A token this near its end is replaced.
_MAX_PAGES = 10_000  # Far above a run's 100,000 rows; ends a listing that never would.


class Foundry:
    def __init__(self, endpoint: str, timeout_seconds: float, credential: "Credential") -> None:
        self._endpoint, self._timeout, self._credential = endpoint, timeout_seconds, credential
        self._token, self._token_expires = "", 0.0
        self._page_size = {"limit": 100}

    @property
    def request_seconds(self) -> float:
        """How long a request can be on its way."""
        return min(_CONNECT_SECONDS, self._timeout) + self._timeout

    def authenticate(self) -> None:
        """Have the client and a token ready, so that the next request has nothing to do but leave."""
        if time.time() > self._token_expires - _TOKEN_MARGIN_SECONDS:
            self._token, self._token_expires = self._credential.get_token(SCOPE)
        _ = self._client

    def probe(self) -> None:
        """A request that needs the project and a role in it, and changes nothing."""
        self.authenticate()
        _rows(self._request("/evals", query={"limit": 1}))

    def find_eval(self, definition: Eval) -> str | None:
        """An equal eval among the project's newest. Foundry has no filter, and a spare one costs nothing."""
        try:
            for row in next(self._pages("/evals", order="desc")):
                metadata = row.get("metadata")
                if isinstance(metadata, dict) and metadata.get(FINGERPRINT) == definition.fingerprint:
                    return _id(row)
        except JudgeError as error:
            if error.cause in (Cause.UNREACHABLE, Cause.THROTTLED, Cause.DENIED):
                raise
        return None

    def create_eval(self, definition: Eval) -> str:
        self.authenticate()
        return _id(self._request("/evals", body=definition.body))

    def create_run(self, eval_id: str, request: Mapping[str, Any]) -> EvalRun:
        """Sends at most one request, with the token that `authenticate` got."""
        reply = self._request(_path(eval_id), body=request)
        _id(reply)
        return read_run(reply)

    def run(self, eval_id: str, run_id: str) -> EvalRun:
        self.authenticate()
        reply = self._request(_path(eval_id, run_id))
        _id(reply)
        return read_run(reply)

    def runs(self, eval_id: str) -> Iterator[list[EvalRun]]:
        """Pages of runs, newest first. If it ends without an error, the listing was complete."""
        for page in self._pages(_path(eval_id), order="desc"):
            yield [read_run(row) for row in page]

    def items(self, eval_id: str, run: EvalRun) -> list[OutputItem]:
        """A final run's items. One that failed before judging anything may have no list at all."""
        try:
            pages = self._pages(f"{_path(eval_id, run.id)}/output_items")
            return [read_item(row) for page in pages for row in page]
        except JudgeError as error:
            if run.items or run.status == "completed" or error.cause not in (Cause.NOT_FOUND, Cause.REJECTED):
                raise
            return []

    def deployments(self) -> list[str] | None:
        """The names of the project's model deployments, or None if one page does not hold them."""
        self.authenticate()
        reply = self._request(f"{self._endpoint}/deployments", query=_API_VERSION)
        return None if reply.get("nextLink") else [str(row.get("name")) for row in _rows(reply, "value")]

    def has_evaluator(self, name: str) -> bool:
        try:
            return bool(_rows(self._evaluator_versions(name), "value"))
        except JudgeError as error:
            if error.cause not in (Cause.NOT_FOUND, Cause.REJECTED):
                raise
            return False

    def create_evaluator(self, body: Mapping[str, Any]) -> None:
        self._evaluator_versions(body["name"], body)

    def _evaluator_versions(self, name: str, body: Mapping[str, Any] | None = None) -> dict[str, Any]:
        self.authenticate()
        path = f"{self._endpoint}/evaluators/{quote(name, safe='')}/versions"
        return self._request(path, body=body, query=_API_VERSION, headers=_PREVIEW)

    def close(self) -> None:
        if client := self.__dict__.pop("_client", None):
            client.close()

    @cached_property
    def _client(self) -> "OpenAI":
        import openai
        from azure.ai.projects import AIProjectClient

        return AIProjectClient(self._endpoint, self._credential).get_openai_client(
            api_key=lambda: self._token,
            max_retries=0,
            timeout=openai.Timeout(self._timeout, connect=min(_CONNECT_SECONDS, self._timeout)),
            # The SDK's own transport ignores proxy variables. A redirect would be a second POST.
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    def _pages(self, path: str, **query: str) -> Iterator[list[dict[str, Any]]]:
        cursors: set[str] = set()
        while len(cursors) < _MAX_PAGES:
            reply = self._page(path, query)
            rows = _rows(reply)
            yield rows
            if not reply.get("has_more"):
                return
            query["after"] = str(reply.get("last_id") or _id(rows[-1] if rows else {}))
            if query["after"] in cursors:
                break
            cursors.add(query["after"])
        raise JudgeError(Cause.UNCLEAR, "Foundry's listing does not end.")

    def _page(self, path: str, query: Mapping[str, str]) -> dict[str, Any]:
        self.authenticate()
        try:
            return self._request(path, query={**query, **self._page_size})
        except JudgeError as error:
            if error.cause is not Cause.REJECTED or not self._page_size:
                raise
        self._page_size = {}  # The largest page is not documented.
        return self._request(path, query=query)

    def _request(
        self,
        path: str,
        *,
        body: Mapping[str, Any] | None = None,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> dict[str, Any]:
        import httpx2
        import openai

        options: openai.RequestOptions = {"params": query or {}, "headers": headers or {}}
        try:
            if body is None:
                content = self._client.get(path, cast_to=bytes, options=options)
            else:
                content = self._client.post(path, cast_to=bytes, body=body, options=options)
        except openai.APIStatusError as error:
            if error.status_code == 401:
                self._token_expires = 0
                self._credential.renew()
            wait = retry_after(error.response.headers.get("retry-after"))
            raise advice.error_for_status(error.status_code, error_text(error.body), wait) from None
        except openai.APIConnectionError as error:
            if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
                message = f"{advice.UNREACHABLE} ({error.__cause__})"
                raise JudgeError(Cause.UNREACHABLE, message) from None
            raise JudgeError(Cause.UNCLEAR, "Foundry's reply timed out or was cut off.") from None
        try:
            reply = json.loads(content)
        except (ValueError, RecursionError):
            raise _unreadable() from None
        if not isinstance(reply, dict):
            raise _unreadable()
        return reply


def connect(settings: Settings, credential: "Credential") -> Foundry:
    """Makes no request. Call `authenticate` to learn whether the credential works."""
    return Foundry(project_endpoint(settings), settings.foundry_timeout_seconds, credential)


def project_endpoint(settings: Settings) -> str:
    if not settings.foundry_endpoint:
        raise UsageError(
            "Set FOUNDRY_PROJECT_ENDPOINT to https://ACCOUNT.services.ai.azure.com/api/projects/PROJECT."
        )
    return settings.foundry_endpoint


def _path(eval_id: str, run_id: str = "") -> str:
    runs = f"/evals/{quote(eval_id, safe='')}/runs"
    return f"{runs}/{quote(run_id, safe='')}" if run_id else runs


def _unreadable() -> JudgeError:
    return JudgeError(
        Cause.UNCLEAR, "The reply is not Foundry's. Check FOUNDRY_PROJECT_ENDPOINT and any proxy."
    )


def _id(reply: Mapping[str, Any]) -> str:
    if isinstance(found := reply.get("id"), str) and found:
        return found
    raise _unreadable()


def _rows(reply: Mapping[str, Any], key: str = "data") -> list[dict[str, Any]]:
    """A reply without a list is no proof that the list is empty."""
    if isinstance(rows := reply.get(key), list) and all(isinstance(row, dict) for row in rows):
        return rows
    raise _unreadable()
