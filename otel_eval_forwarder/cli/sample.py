"""`sample`: the pipeline over OTLP files."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from otel_eval_forwarder.cli.dataset import RowFormat, dataset_row
from otel_eval_forwarder.cli.output import JsonOption, note, plain, print_json, print_table, progress, start
from otel_eval_forwarder.errors import ForwarderError, UsageError
from otel_eval_forwarder.settings import Settings
from otel_eval_forwarder.traces.outcomes import VALID

if TYPE_CHECKING:
    from otel_eval_forwarder.selection.offline import Sampled, SampledWindow

MAX_FILE_BYTES = 2**30  # A file is decoded in memory, which takes about three times its size.


def sample(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Binary OTLP, OTLP JSON, or the Collector file exporter's JSON Lines; - is standard input.",
        ),
    ],
    budget: Annotated[
        int | None,
        typer.Option(min=0, max=10_000, help="Traces for each agent and window. Default: as for serve, 25."),
    ] = None,
    window_seconds: Annotated[
        int | None, typer.Option(min=1, help="Split by end time into windows of this length. Default: one.")
    ] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Print every trace, with its outcome and why.")
    ] = False,
    as_json: JsonOption = False,
    row_format: Annotated[
        RowFormat | None,
        typer.Option("--format", case_sensitive=False, help="Print the picks as a data set, as export does."),
    ] = None,
) -> None:
    """Print the traces that would be chosen from OTLP files.

    Nothing is sent or stored. A trace may be spread over several files, logs included. The settings for
    reading and sampling apply as in serve, the daily limit aside.
    """
    settings = start()
    if row_format and every:
        raise UsageError("--format writes the chosen traces only, so it does not go with --all.")
    if budget is not None:
        settings = settings.model_copy(update={"budget": budget, "agent_budgets": {}})
    from otel_eval_forwarder.selection import offline

    bundles = _gather(files, settings)
    with progress() as bar:
        task = bar.add_task("Sampling", total=len(bundles))
        selections = list(
            offline.sample(
                bundles, settings, window_seconds=window_seconds, advance=lambda n: bar.advance(task, n)
            )
        )
    shown = [
        (selection, trace) for selection in selections for trace in selection.traces if every or trace.chosen
    ]
    if row_format:
        for _, trace in shown:
            print_json(dataset_row(row_format, trace.summary.trace_id, bundles[trace.summary.trace_id]))
    else:
        print_traces(shown, as_json=as_json)
    sys.stdout.flush()
    for line in summary_lines(selections):
        note(line)


def _gather(files: Sequence[Path], settings: Settings) -> Mapping[bytes, bytes]:
    from otel_eval_forwarder.intake.collection import Collection
    from otel_eval_forwarder.otlp.bundles import Rejections
    from otel_eval_forwarder.otlp.files import read_exports

    collection = Collection(settings)
    with progress() as bar:
        for path in bar.track(files, description="Reading"):
            rejections, skipped = Rejections(), list[str]()
            try:
                for fragments in read_exports(_contents(path), rejections, skipped.append):
                    collection.add(fragments, rejections)
            except ForwarderError as error:
                raise ForwarderError(f"Cannot read {path}. {error}") from None
            if skipped:
                note(f"Warning: {path}: {len(skipped)} unreadable line(s) skipped. The first: {skipped[0]}")
            if rejections.count:
                note(f"Warning: {path}: {rejections.count} span(s) refused. {rejections.cause}")
    if not (bundles := collection.bundles()):
        raise ForwarderError(f"There is no usable span in {', '.join(map(str, files))}.")
    return bundles


def _contents(path: Path) -> bytes:
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            data = path.read_bytes() if path.stat().st_size <= MAX_FILE_BYTES else None
    except OSError as error:
        raise ForwarderError(f"{error.strerror}.") from None
    if data is None or len(data) > MAX_FILE_BYTES:
        raise ForwarderError("It is over 1 GiB. Split it: a trace may be spread over several files.")
    return data


def print_traces(shown: Sequence[tuple["SampledWindow", "Sampled"]], *, as_json: bool) -> None:
    rows = (_row(selection, trace) for selection, trace in shown)
    if as_json:
        for row in rows:
            print_json(row)
    elif shown:
        print_table(["Trace ID", "Agent", "Chosen", "Why", "User text"], map(_cells, rows))


def _row(selection: "SampledWindow", trace: "Sampled") -> dict[str, Any]:
    from otel_eval_forwarder.sampling.reasons import Reason

    ruling, decision = trace.ruling, trace.decision
    reason = decision.reason if decision else ruling.reason
    return {
        "trace_id": trace.summary.trace_id.hex(),
        "agent": selection.agent,
        "outcome": ruling.outcome,
        "chosen": trace.chosen,
        "user_text": trace.summary.user_text,
        "reason": reason or ruling.outcome,
        "why": Reason(reason).text if reason else ruling.outcome.meaning,
        "hint": ruling.hint or None,
        "distance": round(decision.distance, 3) if decision and decision.HasField("distance") else None,
        "nearest": (decision.nearest.hex() or None) if decision else None,
        "junk": decision.junk if decision else None,
        "stands_for": round(decision.stands_for, 1) if decision and decision.kind else None,
        "window_start": selection.window.start,
        "window_end": selection.window.end,
    }


def _cells(row: Mapping[str, Any]) -> list[object]:
    near = "" if row["distance"] is None else f" {row['distance']:.2f}"
    if row["nearest"]:
        near += f" from {row['nearest'][:8]}"
    why = f"{row['reason']}{near}{', junk' if row['junk'] and 'junk' not in row['reason'] else ''}"
    return [row["trace_id"], row["agent"], row["chosen"] or "no", why, plain(row["user_text"], 80)]


def summary_lines(selections: Sequence["SampledWindow"]) -> Iterator[str]:
    traces = [trace for selection in selections for trace in selection.traces]
    refused = Counter((t.ruling.outcome, t.ruling.hint) for t in traces if t.ruling.outcome not in VALID)
    chosen = sum(1 for trace in traces if trace.chosen)
    yield f"Chose {chosen} of {len(traces)} traces; {len(traces) - refused.total()} were valid."
    for (outcome, hint), count in refused.most_common():
        yield f"{count} {outcome}: {hint}"
