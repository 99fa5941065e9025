"""A stand-in for Foundry's evals API and for a managed identity, on loopback, with faults on demand.

It follows Microsoft's documents and has never been compared with the live service.
"""

import re
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

from otel_eval_forwarder.appinsights.delivery import OFF_SWITCHES
from otel_eval_forwarder.demo.standin.foundry_judge import Telemetry
from otel_eval_forwarder.demo.standin.foundry_project import JUDGE_MODEL, Project, StoredRun
from otel_eval_forwarder.demo.standin.foundry_requests import RefusalError
from otel_eval_forwarder.demo.standin.server import Answer, Fault, Json, JsonServer, error_body

Route = Literal[
    "token",
    "deployments",
    "create_evaluator",
    "list_evaluator",
    "create_eval",
    "list_evals",
    "create_run",
    "list_runs",
    "get_run",
    "list_items",
]

_PROJECT = "/api/projects/stand-in"
_EVALS = f"{_PROJECT}/openai/v1/evals"
_ROUTES: Mapping[Route, str] = {
    "token": "GET /msi/?",
    "deployments": f"GET {_PROJECT}/deployments",
    "create_evaluator": f"POST {_PROJECT}/evaluators/([^/]+)/versions",
    "list_evaluator": f"GET {_PROJECT}/evaluators/([^/]+)/versions",
    "create_eval": f"POST {_EVALS}",
    "list_evals": f"GET {_EVALS}",
    "create_run": f"POST {_EVALS}/([^/]+)/runs",
    "list_runs": f"GET {_EVALS}/([^/]+)/runs",
    "get_run": f"GET {_EVALS}/([^/]+)/runs/([^/]+)",
    "list_items": f"GET {_EVALS}/([^/]+)/runs/([^/]+)/output_items",
}
_RESOURCE = "https://ai.azure.com"
_IDENTITY_HEADER = "stand-in"


class FoundryStandIn(Project):
    """With `telemetry` it scores only the spans found there; without, it takes every ID on trust."""

    def __init__(self, telemetry: Telemetry | None = None, clock: Callable[[], float] = time.time) -> None:
        super().__init__(telemetry, clock)
        self.faults: list[tuple[Route, Fault]] = []
        self.requests: list[Route] = []
        self.outage: int | None = None
        """A status, such as 503 or 403, that answers everything but token requests."""
        self.on_run_created: Callable[[StoredRun], object] = lambda run: None
        """Called between creating a run and replying. It may block, or kill the client."""
        self.max_page_size = 100
        self._tokens: dict[str, str] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._server = JsonServer(self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        self._server.close()

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self._server.server_port}{_PROJECT}"

    def environment(self) -> dict[str, str]:
        """The variables that point the real SDKs here, and keep them from calling anywhere else."""
        return {
            "FOUNDRY_PROJECT_ENDPOINT": self.endpoint,
            "FOUNDRY_MODEL_NAME": JUDGE_MODEL,
            "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
            "IDENTITY_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}/msi",
            "IDENTITY_HEADER": _IDENTITY_HEADER,
            **dict.fromkeys(OFF_SWITCHES, "true"),
        }

    def inject(self, route: Route, status: int | None = None, **how: Any) -> None:
        """Fail the next request on that route. The keywords are `Fault`'s."""
        self.faults.append((route, Fault(status, **how)))

    def expire_tokens(self) -> None:
        self._tokens.clear()

    def _handle(self, request: str, query: Json, headers: Any, body: Json) -> Answer:
        matches = ((route, re.fullmatch(pattern, request)) for route, pattern in _ROUTES.items())
        route, match = next((found for found in matches if found[1]), (None, None))
        if not route or not match:
            return 404, error_body("No such route."), {}
        with self._lock:
            self.requests.append(route)
            fault, status, reply = self._take_fault(route, body), 200, {}
            try:
                if not fault or fault.applied:
                    self._admit(route, headers)
                    reply = self._answer(route, match.groups(), query, body)
            except RefusalError as refusal:
                status, reply = refusal.status, error_body(str(refusal))
            created = self.runs[-1] if route == "create_run" and "id" in reply else None
        if created:
            self.on_run_created(created)
        return self._server.fail(fault) if fault else (status, reply, {})

    def _take_fault(self, route: Route, body: Json) -> Fault | None:
        if self.outage and route != "token":
            return Fault(self.outage)
        for target, fault in self.faults:
            if target == route and fault.times > 0 and fault.when(body):
                fault.times -= 1
                return fault
        return None

    def _admit(self, route: Route, headers: Any) -> None:
        if route == "token":
            if headers.get("X-IDENTITY-HEADER") != _IDENTITY_HEADER:
                raise RefusalError(401, "X-IDENTITY-HEADER is wrong.")
        elif self._tokens.get(headers.get("Authorization", "").removeprefix("Bearer ")) != _RESOURCE:
            raise RefusalError(401, "The token is missing, has expired or is for another resource.")
        elif route.endswith("_evaluator") and headers.get("Foundry-Features") != "Evaluations=V1Preview":
            raise RefusalError(403, "Custom evaluators are in preview, which takes a header.")

    def _answer(self, route: Route, ids: Sequence[str], query: Json, body: Json) -> Json:
        match route:
            case "token":
                token, resource = f"stand-in-{uuid.uuid4().hex}", query.get("resource", "")
                self._tokens[token] = resource.rstrip("/")
                expires_on = str(int(time.time()) + 3600)
                return {
                    "access_token": token,
                    "expires_on": expires_on,
                    "resource": resource,
                    "token_type": "Bearer",
                }
            case "deployments":
                return {"value": [{"type": "ModelDeployment", "name": JUDGE_MODEL}]}
            case "create_evaluator" | "list_evaluator":
                return self._evaluator_versions(ids[0], body)
            case "create_eval":
                return self._create_eval(body)
            case "list_evals":
                return self._page(list(self.evals.values()), query)
            case "create_run":
                return self._describe(self._create_run(ids[0], body), "queued")
            case "list_runs":
                return self._page([self._describe(run) for run in self._listed(ids[0])], query)
            case "get_run":
                return self._describe(self._run(*ids))
            case "list_items":
                return self._page(self._items(self._run(*ids)), query)

    def _page(self, rows: list[Json], query: Json) -> Json:
        limit = query.get("limit", str(min(20, self.max_page_size)))
        if not limit.isdecimal() or not 0 < int(limit) <= self.max_page_size:
            raise RefusalError(400, "The limit is out of range.")
        rows = rows[::-1] if query.get("order") == "desc" else rows
        start = next((n + 1 for n, row in enumerate(rows) if row["id"] == query.get("after")), 0)
        page = rows[start : start + int(limit)]
        last_id = page[-1]["id"] if page else None
        return {"object": "list", "data": page, "last_id": last_id, "has_more": start + len(page) < len(rows)}
