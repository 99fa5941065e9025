"""What can go wrong at Foundry, and what to tell the user."""

from collections.abc import Iterable, Sequence

from otel_eval_forwarder.judging.foundry.replies import NO_REQUEST
from otel_eval_forwarder.judging.judge import Cause, JudgeError
from otel_eval_forwarder.ledger.judgements import Judgement
from otel_eval_forwarder.settings import PREFIX

_ROLES = (
    "Give the project's managed identity Reader, Log Analytics Reader and Privileged Monitoring Data "
    "Reader on the Application Insights resource and its workspace; a grant takes up to 10 minutes."
)
_ENDPOINT = "FOUNDRY_PROJECT_ENDPOINT is https://ACCOUNT.services.ai.azure.com/api/projects/PROJECT"

UNREACHABLE = f"Cannot connect to Foundry. Check the network, any proxy, and that {_ENDPOINT}."
NO_TRACE_DATA = (
    "Foundry found no trace data. The trace may not be ingested yet "
    f"(raise {PREFIX}INGESTION_DELAY_SECONDS), be sampled out upstream (set OTEL_TRACES_SAMPLER=always_on), "
    f"lack messages on its invoke_agent span (set {PREFIX}DELIVER=chosen), or be in another "
    f"Application Insights than the project's. Or a role is missing. {_ROLES}"
)
NO_AGENT_DATA = (
    "An agent ID must equal gen_ai.agent.id exactly, with its version if it has one, as in `support:3`."
)
NO_RESPONSES = "Foundry did not find every response. It reads only those stored in this project."
STUCK = (
    "Cancel the run in the portal, since it can block others. Either the judge's deployment lacks quota, "
    f"or a role is missing. {_ROLES}"
)
UNLISTED = "Foundry lists fewer results than the run has judged. Its report may show the rest."
CANCELED = "The run was cancelled in Foundry."
UNMATCHED = (
    "The run's items do not account for this turn. It may have been billed, so it is not sent again; "
    "see the run's report."
)

_STATUSES = {
    401: (Cause.DENIED, "Foundry refused the token. Check that the credential is of the project's tenant."),
    403: (
        Cause.DENIED,
        "This identity may not use the project. Give it the Foundry User role on the Foundry account, and "
        "check the account's network rules; a grant takes up to 10 minutes.",
    ),
    404: (Cause.NOT_FOUND, f"Foundry has no such project, eval or run. Check that {_ENDPOINT}."),
    429: (Cause.THROTTLED, "Foundry is throttling requests."),
}
# A gateway can give these after it has passed the request on.
_UNCLEAR_STATUSES = (408, 409, 424, 499)

_NO_MODEL = "The judge's deployment does not exist. Set FOUNDRY_MODEL_NAME to a deployment in the project."
_NO_QUOTA = "The judge's deployment lacks quota. Raise its tokens a minute."
_NO_ROLE = f"A role is missing. The caller needs Foundry User on the Foundry account. {_ROLES}"
_NO_SAFETY = (
    "The project's region has no safety evaluators; only a few regions do. Take violence, sexual, "
    f"self_harm and hate_unfairness out of {PREFIX}EVALUATORS, or use a project in such a region."
)
_NO_DATA_SYMPTOM = "no trace data found"
_SYMPTOMS = (
    ((_NO_DATA_SYMPTOM,), NO_TRACE_DATA),
    (("not supported by the rai service",), _NO_SAFETY),
    (
        (NO_REQUEST,),
        "No agent span holds both the request and the answer, as in a tool loop that the client runs. Set "
        f"{PREFIX}DELIVER=chosen or {PREFIX}JUDGE=inline, so that Foundry gets the whole turn.",
    ),
    (("during data generation",), f"Foundry could not read Application Insights. {_ROLES}"),
    (("does not have any user message",), f"Foundry could not read the messages' content. {_ROLES}"),
    (
        ("deploymentnotfound", "deployment not found", "deployment for this resource does not exist"),
        _NO_MODEL,
    ),
    (("quota", "rate limit", "ratelimit"), _NO_QUOTA),
    (("authoriz", "authoris", "forbidden", "permission", "insufficientaccess"), _NO_ROLE),
)


def error_for_status(status: int, detail: str, retry_after: float) -> JudgeError:
    if status in _STATUSES:
        cause, message = _STATUSES[status]
    elif 400 <= status < 500 and status not in _UNCLEAR_STATUSES:
        cause = Cause.REJECTED
        message = "Foundry rejected the request. " + (
            diagnose(detail)
            or f"Check FOUNDRY_MODEL_NAME and the evaluators, or try {PREFIX}JUDGE_PARAMETER=model "
            f"or {PREFIX}PREVIEW_DATA_SOURCES=true."
        )
    else:
        cause, message = Cause.UNCLEAR, "Foundry failed to handle the request."
    return JudgeError(cause, f"HTTP {status}: {message}", detail=detail, retry_after=retry_after)


def diagnose(server_text: str) -> str:
    """The likely cause and fix of a known symptom, in our own words. Empty for an unknown one."""
    text = server_text.lower()
    return next((advice for signs, advice in _SYMPTOMS if any(sign in text for sign in signs)), "")


def found_no_data(server_text: str) -> bool:
    return _NO_DATA_SYMPTOM in server_text.lower()


def why_not_completed(status: str, server_text: str) -> str:
    if status == "canceled":
        return CANCELED
    return diagnose(server_text) or "The run failed in Foundry. Its report says why."


def refusal_among(judgements: Sequence[Judgement]) -> JudgeError | None:
    """For a run that reported no tokens: its refusal, if Foundry says that no evaluator got to a model.

    Any other error may have been billed, whatever the run reports.
    """
    asked = [one for one in judgements if one.verdict != "skipped"]
    causes = {diagnose(one.reason) if one.verdict == "errored" else "" for one in asked}
    if asked and causes <= {_NO_MODEL, _NO_QUOTA, _NO_ROLE, _NO_SAFETY}:
        return JudgeError(Cause.REJECTED, " ".join(sorted(causes)), detail=asked[0].reason)
    return None


def why_errored(judgements: Iterable[Judgement]) -> str:
    """Empty unless a judge failed with a known symptom."""
    advice = (diagnose(each.reason) for each in judgements if each.verdict == "errored")
    return " ".join(dict.fromkeys(filter(None, advice)))
