"""Every Prometheus metric, declared once. `docs/metrics.md` is generated from this file."""

from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, disable_created_metrics

PREFIX = "eval_forwarder_"


@dataclass(frozen=True)
class LedgerGauge:
    """Read from the ledger at each scrape, so it outlives restarts and every replica reports the same."""

    name: str
    help: str
    labels: tuple[str, ...] = ()


_RATE = ("agent", "evaluator")
_AGENT = ("agent",)
_SLICE = ("agent", "label", "value")
LEDGER_GAUGES = (
    LedgerGauge("ledger_up", "1 if the ledger could be read. Otherwise its gauges are absent."),
    LedgerGauge("picks", "Picks within retention, by state.", ("state",)),
    LedgerGauge("outbox_oldest_seconds", "Age of the oldest unsent pick."),
    LedgerGauge("daily_limit_traces", "The daily limit."),
    LedgerGauge("daily_spent_traces", "Turns sent this UTC day, commands' included."),
    LedgerGauge("daily_left_traces", "Turns still allowed today, after the waiting picks."),
    LedgerGauge("daily_cost", "What this UTC day's tokens cost. Absent without prices."),
    LedgerGauge("daily_cost_limit", "The daily limit in money, if any."),
    LedgerGauge(
        "spending_stopped",
        "1 while nothing is sent: pause, daily_limit, token_limit or cost_limit.",
        ("cause",),
    ),
    LedgerGauge("daily_spent_tokens", "Tokens reported this UTC day."),
    LedgerGauge("pass_rate", "Pass rate of all valid turns.", _RATE),
    LedgerGauge("pass_rate_low", "The lower end of its 95% interval.", _RATE),
    LedgerGauge("pass_rate_high", "The upper end of its 95% interval.", _RATE),
    LedgerGauge("pass_rate_samples", "Verdicts behind it.", _RATE),
    LedgerGauge("coverage", "Their share in windows with a scored baseline.", _RATE),
    LedgerGauge("diverse_pass_rate", "Pass rate of the other picks. Not representative.", _RATE),
    LedgerGauge("mean_score", "Mean score of the picks.", (*_RATE, "kind")),
    LedgerGauge("all_pass_rate", "Share of turns that pass every evaluator.", _AGENT),
    LedgerGauge("all_pass_rate_low", "The lower end of its 95% interval.", _AGENT),
    LedgerGauge("all_pass_rate_high", "The upper end of its 95% interval.", _AGENT),
    LedgerGauge("all_pass_rate_weekly_change", "The last 7 days' share, less the week before's.", _AGENT),
    LedgerGauge("sampled_share", "Share of turns that the application's sampling kept.", _AGENT),
    LedgerGauge("label_turns", "Turns with a label's value.", _SLICE),
    LedgerGauge("label_pass_rate", "Their pass rate.", (*_SLICE, "evaluator")),
    LedgerGauge("label_pass_rate_low", "The lower end of its 95% interval.", (*_SLICE, "evaluator")),
    LedgerGauge("label_pass_rate_high", "The upper end of its 95% interval.", (*_SLICE, "evaluator")),
    LedgerGauge(
        "label_share", "Their share that is unanswered, tool_error, cut_off or thumbs_down.", (*_SLICE, "of")
    ),
    LedgerGauge("label_mean_seconds", "Their mean latency.", _SLICE),
    LedgerGauge("label_mean_tokens", "Their mean tokens.", _SLICE),
    LedgerGauge("unanswered_share", "Share of turns with no answer.", ("agent",)),
    LedgerGauge("refused_share", "Share of turns otherwise refused.", ("agent",)),
    LedgerGauge("open_findings", "Findings neither closed nor dismissed.", ("agent",)),
    LedgerGauge(
        "finding_traffic_share",
        "Estimated share of recent traffic in failing kinds.",
        ("agent",),
    ),
    LedgerGauge(
        "version_worse",
        "1 if `compare` calls the newest version worse, until a day after it last ran.",
        ("agent",),
    ),
    LedgerGauge("safety_failures", "Picks that a safety evaluator failed.", _RATE),
    LedgerGauge("judge_agreement", "Share of reviewed verdicts that people confirmed.", ("evaluator",)),
    LedgerGauge("judge_failing", "1 while the judge keeps failing, so that picks wait."),
    LedgerGauge("thumbs_down_share", "Share of turns with a thumbs-down.", ("agent",)),
    LedgerGauge("feedback_agreement", "Share of users' ratings that the judge agreed with.", ("agent",)),
    LedgerGauge("unmet_requests", "Requested turns that were not judged, over 24 hours.", ("agent", "cause")),
    LedgerGauge("alerts_waiting", "Alerts not yet sent."),
    LedgerGauge(
        "agent_info", "Always 1. Splits an agent's key into name and version.", ("agent", "name", "version")
    ),
)


class Metrics:
    """What this process counts. Like any counter, these restart with it."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter, gauge = self._counter, self._gauge
        self.exports = counter(
            "exports",
            "Export requests: accepted, invalid, too_large, denied, from_page, retry, or a wrong protocol.",
            "signal",
            "result",
        )
        self.rejected_spans = counter("rejected_spans", "Spans refused within accepted exports.")
        self.traces = counter("traces", "Turns, each counted once when it settles.", "agent", "outcome")
        self.corrected_traces = counter(
            "corrected_traces",
            "Counts taken back from `traces_total` when more spans came.",
            "agent",
            "outcome",
        )
        self.late_traces = counter("late_traces", "Resent or late parts of decided traces.")
        self.open_traces = gauge("open_traces", "Traces not yet settled.")
        self.intake_bytes = gauge("intake_bytes", "Stored spans of open traces and of candidates.")
        self.held_bytes = gauge("held_bytes", "Stored spans of turns held for requests or rereading.")
        self.unpublished = gauge("unpublished_shortlists", "Shortlists not yet in the ledger.")
        self.chosen = counter("chosen", "Picks made.", "agent", "kind")
        self.limited = counter("limited", "Picks that the daily limit cut.", "agent")
        self.requests = counter(
            "requests",
            "Requests to judge a turn: requested, already_picked, over_budget or daily_limit.",
            "agent",
            "result",
        )
        self.runs = counter(
            "runs", "Attempts to create a run: created, refused, unclear or dry_run.", "result"
        )
        self.tokens = counter("tokens", "Tokens that the judges reported.", "agent")
        self.deliveries = counter(
            "deliveries",
            "Traces for Application Insights: delivered, unconfirmed, retry, rejected or dropped.",
            "result",
        )
        self.deliver_queue_bytes = gauge("deliver_queue_bytes", "Traces waiting for Application Insights.")
        self.relayed = counter(
            "relayed",
            "Exports for the relay's back end, or of `scores`: sent, partial, retry, rejected or dropped.",
            "signal",
            "result",
        )
        self.relay_queue_bytes = gauge("relay_queue_bytes", "Exports waiting for the relay's back end.")
        self.errors = counter("errors", "Failed background steps, which are retried.", "step")

    def trim_agents(self, most: int) -> None:
        """Agents come and go, so past this many the longest-known lose their series."""
        for counter in (
            self.traces,
            self.corrected_traces,
            self.chosen,
            self.limited,
            self.requests,
            self.tokens,
        ):
            samples = (sample for family in counter.collect() for sample in family.samples)
            for agent in list(dict.fromkeys(sample.labels["agent"] for sample in samples))[:-most]:
                counter.remove_by_labels({"agent": agent})

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(PREFIX + name, text, labels, registry=self.registry)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(PREFIX + name, text, registry=self.registry)
