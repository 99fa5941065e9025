"""`backfill`: the pipeline over an agent's past traces in Application Insights."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.output import JsonOption, note, progress, start
from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.model.outcomes import Outcome
from otel_eval_forwarder.settings import PREFIX, Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.appinsights.queries import Logs
    from otel_eval_forwarder.judging.judges import Judges
    from otel_eval_forwarder.ledger.database import Ledger
    from otel_eval_forwarder.selection.offline import SampledWindow, Turns

_DEFAULT_HOURS = 24
_LONGEST_ID = 1024


def backfill(
    agent_id: Annotated[
        str | None,
        typer.Argument(metavar="AGENT_ID", help="An agent's ID, name or name:version. Default: AGENT_ID."),
    ] = None,
    max_traces: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=10_000, help="Turns to judge in all. Default: the budget, 25."),
    ] = None,
    lookback_hours: Annotated[
        int | None,
        typer.Option(metavar="H", min=1, help="How far back to read. Default: TRACE_LOOKBACK_HOURS, or 24."),
    ] = None,
    max_read: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=100_000, help="Traces to read. Of more, a random sample is read."
        ),
    ] = 10_000,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the picks; send and store nothing.")
    ] = False,
    wait: Annotated[bool, typer.Option(help="Wait for the scores.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Sample an agent's past traces and have them judged.

    It reads the Application Insights resource that APPINSIGHTS_RESOURCE_ID names. It shares the daily limit
    with `serve`, which may be running, and skips turns that were already picked or judged. It prints the
    picks; `results` shows the scores.
    """
    settings, started_at = start(), time.time()
    agent, hours = _scope(settings, agent_id, lookback_hours)
    from otel_eval_forwarder.appinsights.queries import Logs
    from otel_eval_forwarder.judging.judges import Judges, check_settings
    from otel_eval_forwarder.ledger.database import Ledger, refuse_if_left_behind
    from otel_eval_forwarder.selection.backfill import choose_among, record
    from otel_eval_forwarder.selection.limits import Account, refuse_if_paused

    refuse_if_left_behind(settings)
    ledger, sending = Ledger(settings), not (dry_run or settings.dry_run)
    judges = Judges(settings, ledger, ledger.now)
    logs = Logs(settings, judges.credential, patient=True)
    with closing(logs), closing(ledger), closing(judges):
        if sending:  # A wrong setting shows before the reading, which can take minutes.
            check_settings(settings)
            judges.current.authenticate()
        wanted = max_traces or settings.budget_for(agent)
        with ledger.read() as db:
            if sending:
                refuse_if_paused(db)
            account = Account(db, settings, ledger.now())
            total, limit = min(wanted, account.left), account.tightest
        if total < wanted:
            note(f"The daily limit leaves room for {total} of {wanted} turns today.")
        bundles = _read(logs, ledger, settings, agent, hours, max_read) if total else {}
        turns = _turns(ledger, judges.redaction.bundles(bundles), settings)
        sampled = choose_among(ledger, turns, settings, total)
        if sampled:
            _print(sampled, as_json=as_json)
        if not sending:
            note("This was a dry run: nothing was sent or stored.")
            return
        chosen = sum(len(selection.picks) for selection in sampled)
        if left_out := chosen - record(ledger, settings, sampled, turns):
            note(f"{left_out} pick(s) are left out: a sidecar has just taken them or their room.")
        _forward(ledger, judges, started_at, wait=wait)
    if wanted and not total:
        raise ForwarderError(f"Today's limit is spent. Raise {limit.setting}, or try after midnight UTC.")


def _scope(settings: Settings, agent_id: str | None, lookback_hours: int | None) -> tuple[str, int]:
    agent = (agent_id or settings.agent_id or "").strip()
    if not agent:
        raise UsageError("Name an agent, as in `backfill support:1`, or set AGENT_ID.")
    if len(agent) > _LONGEST_ID or agent.encode(errors="replace").decode() != agent:
        raise UsageError(f"An agent's ID is Unicode text of at most {_LONGEST_ID} characters.")
    hours = (
        lookback_hours or settings.trace_lookback_hours or min(_DEFAULT_HOURS, settings.max_lookback_hours)
    )
    if hours > settings.max_lookback_hours:
        raise UsageError(
            f"A run looks back {settings.max_lookback_hours} hours at most ({PREFIX}MAX_LOOKBACK_HOURS), "
            f"so traces from {hours} hours ago could not be judged."
        )
    return agent, hours


def _read(
    logs: "Logs", ledger: "Ledger", settings: Settings, agent: str, hours: int, most: int
) -> dict[bytes, bytes]:
    from otel_eval_forwarder.appinsights.history import HistoryReader
    from otel_eval_forwarder.ledger.picks import worth_reading

    # A pick expires in the last hour of a run's lookback. The newest may still be arriving.
    now, hours_back = time.time(), min(hours, settings.max_lookback_hours - 1.25)
    history = HistoryReader(logs, now - hours_back * 3600, now - min(settings.ingestion_delay_seconds, 1800))
    with progress() as bar:
        task = bar.add_task("Reading Application Insights", total=None)
        found = history.trace_ids(agent, most + 1)
        with ledger.read() as db:
            new = worth_reading(db, found[:most])
        bar.update(task, total=len(new))
        past = history.read(new, lambda traces: bar.advance(task, traces))
    if not found:
        raise ForwarderError(
            f"Application Insights has no invoke_agent span of {agent!r} in the last {hours} hour(s), the "
            "newest minutes aside. The match is exact, and case matters. Try a longer --lookback-hours."
        )
    if len(found) > most or past.cut_short:
        note(f"The agent has more traces than were read. These {len(past.bundles)} are a random sample.")
    if skipped := len(found[:most]) - len(new):
        note(f"Skipped {skipped} trace(s) that were already picked or judged.")
    if past.unreadable:
        note(f"Warning: skipped {past.unreadable} trace(s) that no query returned whole.")
    if past.withheld:
        message = (
            f"The messages of {past.withheld} trace(s) are in AppGenAIContent, which gave none. This "
            "identity needs Privileged Monitoring Data Reader on the resource."
        )
        if past.withheld == len(past.bundles):
            raise ForwarderError(message)
        note(f"Warning: {message}")
    return past.bundles


def _turns(ledger: "Ledger", bundles: Mapping[bytes, bytes], settings: Settings) -> "Turns":
    from otel_eval_forwarder.selection.backfill import new_turns

    with progress() as bar:
        task = bar.add_task("Sampling", total=len(bundles))
        turns = new_turns(ledger, bundles, settings, lambda traces: bar.advance(task, traces))
    if refused := sum(summary.outcome is Outcome.CONTENT_ELSEWHERE for summary, _ in turns.values()):
        note(
            f"A trace run cannot judge {refused} turn(s) as they stand: they share a trace, or their "
            "messages are not on the agent span. `backfill` delivers no copies, so set "
            f"{PREFIX}JUDGE=inline or local."
        )
    return turns


def _print(sampled: Sequence["SampledWindow"], *, as_json: bool) -> None:
    from otel_eval_forwarder.cli.sampled import print_turns, summary_lines

    print_turns(sampled, as_json=as_json)
    for line in summary_lines(sampled):
        note(line)


def _forward(ledger: "Ledger", judges: "Judges", since: float, *, wait: bool) -> None:
    from otel_eval_forwarder.app.judging import forward
    from otel_eval_forwarder.ledger.jobs import open_selections
    from otel_eval_forwarder.ledger.selections import BACKFILL
    from otel_eval_forwarder.ledger.states import UNFINISHED, JobState

    with ledger.read() as db:
        selection_ids = open_selections(db, BACKFILL, since)
    if not selection_ids:
        return
    try:
        with progress() as bar:
            task = bar.add_task("Judging", total=None)
            for reached in forward(judges, selection_ids, wait=wait):
                total = reached.states.total()
                bar.update(task, total=total, completed=total - reached.count(*UNFINISHED))
    except KeyboardInterrupt:
        note("Stopped. The picks wait until `serve` or the next `backfill` takes them up.")
        raise
    for (state, cause), count in reached.notes.most_common():
        note(f"{count} {state}: {cause}")
    if running := reached.count(JobState.SUBMITTED):
        note(f"{running} turn(s) are being judged. `serve` or the next `backfill` collects their scores.")
    if scored := reached.count(JobState.SCORED):
        note(f"{scored} of {total} turn(s) were scored. `results` shows the pass rates.")
    if not scored and not running:
        raise ForwarderError("No turn was scored.")
