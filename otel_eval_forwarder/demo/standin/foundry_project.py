"""The stand-in's project: its evals, its runs and what they would have cost."""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from otel_eval_forwarder.demo.standin import foundry_judge as judge
from otel_eval_forwarder.demo.standin.foundry_judge import Telemetry
from otel_eval_forwarder.demo.standin.foundry_requests import (
    RefusalError,
    Wanted,
    check_eval,
    check_evaluator,
    read_run,
)
from otel_eval_forwarder.demo.standin.server import Json
from otel_eval_forwarder.judging.evaluators import BUILT_IN

JUDGE_MODEL = "stand-in-judge"
TOKENS_PER_JUDGEMENT = 1000  # A tenth of them are output.
NO_SAFETY = "The needed capability 'content harm' is not supported by the RAI service in this region."
_USAGE_ROWS = (JUDGE_MODEL, "azure_ai_evaluation")  # The second repeats the total.
NO_TRACE_DATA = "No trace data found where customDimensions.gen_ai.input.messages or output.messages exist."


@dataclass
class StoredRun:
    id: str
    eval_id: str
    created_at: float
    request: Json
    """The body that created it."""
    items: list[Json] = field(default_factory=list)
    error: Any = None
    canceled: bool = False

    def cancel(self) -> None:
        """As a user might in the portal, before it has judged anything."""
        self.canceled, self.items = True, []

    @property
    def data_source(self) -> Json:
        return dict(self.request["data_source"])

    @property
    def trace_ids(self) -> list[str]:
        """The traces that it names, or those of its rows."""
        rows = self.data_source.get("source", {}).get("content", ())
        return [*self.data_source.get("trace_ids", ()), *(row["item"].get("trace_id") for row in rows)]

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self.request.get("metadata") or {})


class Project:
    """The public attributes may be changed at any time. A run is judged at the moment it is created."""

    def __init__(self, telemetry: Telemetry | None = None, clock: Callable[[], float] = time.time) -> None:
        self._telemetry, self._clock = telemetry, clock
        self.evals: dict[str, Json] = {}
        self.evaluators: dict[str, list[Json]] = {}
        """Each custom evaluator's versions."""
        self.runs: list[StoredRun] = []
        self.verdicts: dict[str, bool] = {}
        """Whether a trace, conversation or response passes, by its ID."""
        self.passes: Callable[[Json, str], bool | None] = lambda item, evaluator: True
        """The verdict on any other item, or None for a judge that fails."""
        self.flaw: Callable[[str, str], str] = lambda request, answer: ""
        """Given a turn's texts, the reason for which the quality evaluators fail it, if they do."""
        self.has_safety = True
        """Whether its region has the safety evaluators."""
        self.errored: set[str] = set()
        """IDs on which the judge fails."""
        self.missing: set[str] = set()
        """IDs that are not found."""
        self.run_error: Any = None
        """If set, new runs judge nothing and fail with it."""
        self.no_data_error: Any = {"code": "UserError", "message": NO_TRACE_DATA}
        """With None, a run that finds nothing completes with no items instead."""
        self.run_seconds = 0.0
        """How long a run is in progress."""
        self.listing_delay = 0.0
        """How long a new run is left out of listings."""
        self.items_delay = 0.0
        """How long after a run's end its items are listed."""
        self.result_counts = True
        """Whether a run says how many items it has."""

    def billed(self) -> Counter[str]:
        """How many runs have judged each trace, or each turn that came as a row."""
        runs = ([item["datasource_item"] for item in run.items] for run in list(self.runs))
        judged = ({item.get("turn_id") or item.get("trace_id") for item in items} for items in runs)
        return Counter(id_ for ids in judged for id_ in ids if id_)

    def delete_evals(self) -> None:
        """As a user might in the portal. Their runs stay on the bill."""
        self.evals.clear()

    def _evaluator_versions(self, name: str, new: Json) -> Json:
        if new:
            check_evaluator(new)
            versions = self.evaluators.setdefault(name, [])
            versions.append({**new, "version": str(len(versions) + 1)})
            return versions[-1]
        if name not in self.evaluators:
            raise RefusalError(404, "No such evaluator.")
        return {"value": self.evaluators[name]}

    def _create_eval(self, body: Json) -> Json:
        check_eval(body, JUDGE_MODEL, self.evaluators)
        id_ = f"eval_{uuid.uuid4().hex}"
        self.evals[id_] = {**body, "id": id_, "object": "eval", "created_at": int(self._clock())}
        return self.evals[id_]

    def _eval(self, eval_id: str) -> Json:
        if eval_id not in self.evals:
            raise RefusalError(404, "No such eval.")
        return self.evals[eval_id]

    def _create_run(self, eval_id: str, body: Json) -> StoredRun:
        eval_ = self._eval(eval_id)
        criteria = read_run(body, eval_, self._clock())
        run = StoredRun(f"evalrun_{uuid.uuid4().hex}", eval_id, self._clock(), body, error=self.run_error)
        if not run.error:
            found = self._find(criteria)
            run.items = [self._judge(run, n, item, eval_["testing_criteria"]) for n, item in enumerate(found)]
            run.error = None if found else self.no_data_error
        self.runs.append(run)
        return run

    def _run(self, eval_id: str, run_id: str) -> StoredRun:
        self._eval(eval_id)
        for run in self.runs:
            if (run.eval_id, run.id) == (eval_id, run_id):
                return run
        raise RefusalError(404, "No such run.")

    def _listed(self, eval_id: str) -> list[StoredRun]:
        self._eval(eval_id)
        until = self._clock() - self.listing_delay
        return [run for run in self.runs if run.eval_id == eval_id and run.created_at <= until]

    def _ended(self, run: StoredRun) -> bool:
        return self._clock() >= run.created_at + self.run_seconds

    def _items(self, run: StoredRun) -> list[Json]:
        return run.items if self._clock() >= run.created_at + self.run_seconds + self.items_delay else []

    def _describe(self, run: StoredRun, status: str = "") -> Json:
        ended = not status and self._ended(run)
        items = run.items if ended else []
        counts = Counter(item["status"] for item in items)
        tokens = TOKENS_PER_JUDGEMENT * sum(len(item["results"]) for item in items)
        used = {
            "prompt_tokens": tokens - tokens // 10,
            "completion_tokens": tokens // 10,
            "total_tokens": tokens,
        }
        totals = {
            "total": len(items),
            "passed": counts["pass"],
            "failed": counts["fail"],
            "errored": counts["error"],
        }
        final = "canceled" if run.canceled else "failed" if run.error else "completed"
        return {
            **run.request,
            "object": "eval.run",
            "id": run.id,
            "eval_id": run.eval_id,
            "created_at": int(run.created_at),
            "status": status or (final if ended else "in_progress"),
            "report_url": f"https://stand-in.invalid/runs/{run.id}",
            "result_counts": totals if self.result_counts else None,
            "per_model_usage": [{"model_name": name, **used} for name in _USAGE_ROWS] if tokens else [],
            "error": run.error if ended else None,
        }

    def _find(self, criteria: Wanted) -> list[Json]:
        by, wanted = criteria.field, [value for value in criteria.values if value not in self.missing]
        if by == "row":
            return [row for row in criteria.rows if row.get("trace_id") not in self.missing]
        if self._telemetry is None or by == "resp_id":
            return (
                [] if by == "agent_id" else [judge.made_up_turn(**{by: v}) for v in wanted[: criteria.most]]
            )
        spans = judge.agent_spans(self._telemetry, criteria.start, criteria.end)
        if by == "agent_id":
            matches = (span.trace_id for span in spans if span.properties.get("gen_ai.agent.id") in wanted)
            by, wanted = "trace_id", list(dict.fromkeys(matches))
        turns = [judge.turn(span) for span in spans]
        readable = {turn[by] for turn in turns if turn["query"] or turn["response"]}
        groups = [[t for t in turns if t[by] == value] for value in wanted if value in readable][
            : criteria.most
        ]
        if by == "trace_id":
            return [turn for group in groups for turn in group]
        return [
            {**group[-1], "messages": [m for turn in group for m in turn["query"] + turn["response"]]}
            for group in groups
        ]

    def _judge(self, run: StoredRun, number: int, item: Json, criteria: Sequence[Json]) -> Json:
        ids = [item[key] for key in ("turn_id", "trace_id", "conversation_id", "resp_id") if item.get(key)]
        results = [self._result(criterion, item, ids) for criterion in criteria]
        failed = any(result["label"] == "fail" for result in results)
        return {
            "object": "eval.run.output_item",
            "id": f"{run.id}_{number}",
            "eval_id": run.eval_id,
            "run_id": run.id,
            "created_at": int(run.created_at),
            "status": "error" if self.errored.intersection(ids) else "fail" if failed else "pass",
            "datasource_item_id": number,
            "datasource_item": item,
            "sample": {"error": None},
            "results": results,
        }

    def _result(self, criterion: Json, item: Json, ids: Sequence[str]) -> Json:
        entry = BUILT_IN.get(criterion["evaluator_name"].removeprefix("builtin."))
        safety = entry is not None and not entry.needs_model
        if safety and not self.has_safety:
            return judge.errored(criterion, NO_SAFETY)
        told = next((self.verdicts[id_] for id_ in ids if id_ in self.verdicts), None)
        passes = self.passes(item, criterion["name"]) if told is None else told
        if passes is None or self.errored.intersection(ids):
            return judge.errored(criterion, "told to fail.")
        flaw = "" if safety else self.flaw(judge.last_text(item["query"]), judge.last_text(item["response"]))
        return judge.result(criterion, item, passes=passes and not flaw, reason=flaw)
