"""What the commands that have subjects judged show while they wait."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from otel_eval_forwarder.cli.output import note, progress
from otel_eval_forwarder.results.formatting import counted
from otel_eval_forwarder.settings import Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.judging.command import Command
    from otel_eval_forwarder.judging.judge import Subject
    from otel_eval_forwarder.ledger.judgements import Judgement, Scored, Usage
    from otel_eval_forwarder.model.criteria import Criteria


def judge_with_progress(command: "Command", subjects: Sequence["Subject"]) -> dict[str, list["Scored"]]:
    """Say the most that it can spend, and then judge."""
    if not subjects or command.failure:
        return {}
    most, usage = command.ceiling(subjects)
    tokens = f" and {amount(command.judges.settings, usage)}" if usage else ", whose tokens Foundry decides"
    note(
        f"Judging {counted(len(subjects), subjects[0].level)}: at most {counted(most, 'judgement')}{tokens}."
    )
    with progress() as bar:
        task = bar.add_task("Judging", total=len(subjects))
        return command.judge(subjects, lambda done: bar.advance(task, done))


def amount(settings: Settings, usage: "Usage") -> str:
    cost = settings.cost(usage.tokens, usage.output_tokens)
    return counted(usage.tokens, "token") + ("" if cost is None else f" ({settings.money(cost)})")


def score_row(criteria: "Criteria", judgement: "Judgement") -> dict[str, Any]:
    shown = {name: getattr(judgement, name) for name in ("evaluator", "verdict", "score", "reason")}
    return shown | {"model": criteria.model, "rubric_version": criteria.rubric_version}
