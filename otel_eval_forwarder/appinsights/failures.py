"""What Application Insights' refusals mean. Its own words are never repeated: they can quote a prompt."""

from otel_eval_forwarder.appinsights.connection import CONNECTION_STRING
from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.settings import PREFIX

_WRONG_RESOURCE = f"Check {CONNECTION_STRING} against the resource's Overview page."
_DAILY_CAP = "The resource has reached its daily cap. Raise it, or wait for its reset."
_FIXES = {
    401: f"If the resource requires Entra authentication, set {PREFIX}DELIVER_WITH_ENTRA=true.",
    402: _DAILY_CAP,
    403: "The sidecar's identity needs Monitoring Metrics Publisher on the resource.",
    404: _WRONG_RESOURCE,
    439: _DAILY_CAP,
}
# These fault the trace. Any other refusal passes or can be mended, so the trace waits.
_REJECTIONS = (206, 400, 413)


class DeliveryError(ForwarderError):
    def __init__(
        self, message: str, *, retryable: bool, retry_after: float = 0.0, in_doubt: bool = False
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after
        self.in_doubt = in_doubt
        """Whether the request may have been stored all the same."""


def refusal(status: int, message: str, retry_after: float) -> DeliveryError:
    message = message.lower()
    if "sampled out" in message:
        return DeliveryError(
            "Application Insights' ingestion sampling dropped it. Under Usage and estimated costs, set "
            "Data sampling to 100%.",
            retryable=False,
        )
    wrong_key = "instrumentation key" in message
    if status in _REJECTIONS and not wrong_key:
        return DeliveryError(f"Application Insights rejected it with status {status}.", retryable=False)
    fix = _FIXES.get(status, _WRONG_RESOURCE if wrong_key else "")
    return DeliveryError(
        f"Application Insights answered {status}. {fix}".rstrip(), retryable=True, retry_after=retry_after
    )
