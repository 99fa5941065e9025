"""Kusto queries on the Application Insights resource."""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from otel_eval_forwarder.appinsights.connection import DELIVERED, RESOURCE_ID, resource_id
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.retry import retry_after
from otel_eval_forwarder.settings import PREFIX, Settings

if TYPE_CHECKING:
    from azure.core.credentials import TokenCredential

TRACE_ID = re.compile(r"[0-9a-f]{32}")
IS_AGENT_SPAN = 'tostring(customDimensions["gen_ai.operation.name"]) == "invoke_agent"'

MARGIN_SECONDS = 3600  # Around a query's time range, for clocks that differ and for a trace at its edge.
_SKEW_SECONDS = 86_400  # An application's clock may be ahead of ours.
_FIXES = {
    401: f"The token is for another tenant, or {PREFIX}LOGS_ENDPOINT is another cloud's.",
    403: "This identity needs Log Analytics Reader on the resource. A new role can take 10 minutes.",
    404: f"Check {RESOURCE_ID}.",
}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\t": "\\t", "\n": "\\n", "\r": "\\r"})


class QueryError(ForwarderError):
    def __init__(self, message: str, status: int | None = None, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


@dataclass(frozen=True)
class QueryResult:
    rows: list[dict[str, Any]]
    complete: bool
    """False if a limit or a fault left rows out."""


@dataclass(frozen=True)
class Arrived:
    found: frozenset[str]
    complete: bool
    """If not, the absence of a trace proves nothing."""


def literal(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'


def literals(texts: Iterable[str]) -> str:
    return f"({', '.join(map(literal, texts))})"


class Logs:
    def __init__(self, settings: Settings, credential: "TokenCredential", *, patient: bool = False) -> None:
        """A command is `patient`: it retries and waits for slow queries. A sidecar must be able to stop."""
        from azure.monitor.query import LogsQueryClient

        from otel_eval_forwarder.appinsights.tokens import TokenPolicy

        self._resource = quote(unquote(resource_id(settings)), safe="/()")
        self._seconds = 180 if patient else 10
        endpoint = settings.logs_endpoint.removesuffix("/v1")
        self._client = LogsQueryClient(
            credential,
            endpoint=endpoint,
            authentication_policy=TokenPolicy(credential, f"{endpoint}/.default"),
            connection_timeout=4,
            read_timeout=self._seconds + 2,
            retry_total=5 if patient else 0,
            retry_status=5,
        )

    def arrived(self, ids: Sequence[str], since: float, *, delivered: bool = False) -> Arrived:
        """Which traces have an agent span there. With `delivered`, only the sidecar's own copy counts."""
        own = f'| where isnotempty(customDimensions["{DELIVERED}"])\n' if delivered else ""
        answer = self.query(
            "union withsource=tbl dependencies, requests\n"
            f"| where operation_Id in {literals(ids)}\n"
            f"| where {IS_AGENT_SPAN}\n{own}"
            "| summarize spans = count() by operation_Id, tbl",
            since,
            max(since, time.time()) + _SKEW_SECONDS,
        )
        return Arrived(frozenset(ids) & {row.get("operation_Id") for row in answer.rows}, answer.complete)

    def query(self, text: str, start: float, end: float) -> QueryResult:
        from azure.core.exceptions import AzureError, HttpResponseError
        from azure.monitor.query import LogsQueryResult

        from otel_eval_forwarder.appinsights.tokens import NoTokenError

        span = (datetime.fromtimestamp(max(0, start), UTC), datetime.fromtimestamp(end, UTC))
        try:
            result = self._client.query_resource(
                self._resource, text, timespan=span, server_timeout=self._seconds
            )
        except NoTokenError as error:
            raise QueryError(str(error)) from None
        except HttpResponseError as error:
            status = error.status_code
            asked = retry_after(getattr(error.response, "headers", {}).get("Retry-After"))
            message = f"Application Insights answered a query with {status}. {_FIXES.get(status or 0, '')}"
            raise QueryError(message.rstrip(), status, asked) from None
        except AzureError:
            raise QueryError("Application Insights' query endpoint did not answer.") from None
        except (AttributeError, KeyError, TypeError, ValueError):  # The library trusts the reply's shape.
            raise QueryError(f"What answered is not Azure Monitor. Check {PREFIX}LOGS_ENDPOINT.") from None
        tables = result.tables if isinstance(result, LogsQueryResult) else result.partial_data
        rows = [dict(zip(table.columns, row, strict=False)) for table in tables[:1] for row in table.rows]
        return QueryResult(rows, isinstance(result, LogsQueryResult))

    def close(self) -> None:
        self._client.close()
