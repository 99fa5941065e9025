"""`replay`: try a fixed agent, or a new judge, on exported cases."""

import secrets
import signal
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from otel_eval_forwarder.cli.evaluate import FailUnder
from otel_eval_forwarder.cli.judging import amount, judge_with_progress
from otel_eval_forwarder.cli.output import JsonOption, note, plain, print_json, print_table, progress, start
from otel_eval_forwarder.errors import FailedCheckError, ForwarderError, UsageError
from otel_eval_forwarder.model.text import shortened
from otel_eval_forwarder.results.formatting import counted, percent
from otel_eval_forwarder.settings import Settings

if TYPE_CHECKING:
    from otel_eval_forwarder.app.replay import Bench
    from otel_eval_forwarder.replay.answers import Answer, Limits
    from otel_eval_forwarder.replay.cases import Case, CaseFiles
    from otel_eval_forwarder.replay.pairs import Pair, Totals

_SHOWN_CHARACTERS = 400  # Of each text. --json and --junit have them whole.


def replay(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Cases: what export wrote, or a request on each line. - is standard input.",
        ),
    ],
    url: Annotated[
        str | None, typer.Option(metavar="URL", help="The candidate's OpenAI-compatible base URL.")
    ] = None,
    command: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND",
            help="The candidate as a program. It gets a case as JSON on standard input, and prints its "
            "answer or its messages. It runs once for each case, without a shell.",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to ask at --url. Default: the agent's name.")
    ] = None,
    with_instructions: Annotated[
        bool,
        typer.Option(
            "--with-instructions", help="Send the recorded system prompt too, as a bare model needs it."
        ),
    ] = False,
    otlp_port: Annotated[
        int | None,
        typer.Option(
            metavar="PORT",
            min=1,
            max=65_535,
            help="Receive the candidate's OTLP on this loopback port. A --command gets one without it.",
        ),
    ] = None,
    agent: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Whose evaluators and rubrics judge a case that names no agent."),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(metavar="N", min=1, max=64, help="The most cases at the candidate at once.")
    ] = 4,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, max=86_400, help="The candidate's time for one case.")
    ] = 120,
    fail_under: FailUnder = None,
    junit: Annotated[Path | None, typer.Option(metavar="PATH", help="Write a JUnit report for CI.")] = None,
    json: JsonOption = False,
) -> None:
    """Show what a candidate agent fixes and breaks, on exported cases.

    The candidate's tools really run, and the judge is paid for. With no candidate, the recorded answers are
    judged again, which tries a new rubric or judge against the recorded verdicts and people's reviews.
    No production rate changes.

    Exits with 3 if the candidate is worse by a paired test or under --fail-under, and with 1 if any case
    could not be judged.
    """
    settings = start()
    if url is not None and command is not None:
        raise UsageError("Give --url or --command, not both.")
    has_candidate = url is not None or command is not None
    if (model and url is None) or ((otlp_port or with_instructions) and not has_candidate):
        raise UsageError("--model needs --url, and --otlp-port and --with-instructions need a candidate.")
    from otel_eval_forwarder.app.replay import open_bench
    from otel_eval_forwarder.replay.answers import Limits
    from otel_eval_forwarder.replay.cases import read_cases
    from otel_eval_forwarder.replay.junit import junit_report

    # CI cancels a job with SIGTERM, which must also end the candidate and keep the scores so far.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    read, bench = read_cases(files, agent), None
    _check_cases(read.cases, has_candidate=has_candidate)
    if has_candidate:
        bench = open_bench(settings, url=url, command=command, model=model, otlp_port=otlp_port)
    if junit:
        _write(junit, b"")  # An unusable path shows before anything is spent, and no old report stays.
    with _judged(settings, read, bench, Limits(concurrency, timeout, with_instructions)) as pairs:
        if junit:
            _write(junit, junit_report(pairs))
        if json:
            for pair in pairs:
                print_json(pair.row())
        else:
            print_pairs(pairs, has_candidate=has_candidate)
    conclude(pairs, fail_under, has_candidate=has_candidate)


def _check_cases(cases: Sequence["Case"], *, has_candidate: bool) -> None:
    from otel_eval_forwarder.model.criteria import Level

    if has_candidate and (whole := [case for case in cases if case.level == Level.CONVERSATION]):
        raise UsageError(
            f"The case in {whole[0].place} is a whole conversation, whose later requests depend on the "
            "earlier answers. Only turns can be sent to a candidate: use `export --level turn`."
        )
    if not has_candidate and not any(case.turn.response for case in cases):
        raise UsageError("No case has a recorded answer to judge. Give --url or --command.")


def _write(path: Path, report: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(report)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def _judged(
    settings: Settings, read: "CaseFiles", bench: "Bench | None", limits: "Limits"
) -> Iterator[list["Pair"]]:
    """Print within it. A judge's failure or a Ctrl-C is raised on leaving, so no paid score is lost."""
    from otel_eval_forwarder.app.judging import open_command
    from otel_eval_forwarder.redaction import open_redaction
    from otel_eval_forwarder.replay.scoring import Trial
    from otel_eval_forwarder.selection.limits import refuse_if_paused

    cases, redaction = read.cases, open_redaction(settings, secrets.token_bytes)
    with open_command(settings, note) as judging:
        with judging.ledger.read() as db:
            refuse_if_paused(db)  # Before the candidate's tools run for nothing.
        criteria = {key: judging.criteria(*key) for key in {(case.agent, case.level) for case in cases}}
        for (name, level), some in criteria.items():
            if not some:
                raise UsageError(f"No evaluator or rubric judges a {level} of {name!r}. See --agent.")
        in_use = {each.evaluator for some in criteria.values() for each in some}
        for line in _notes(read, in_use, has_candidate=bench is not None):
            note(line)
        answers = _answers(bench, cases, limits) if bench else [None] * len(cases)
        trials = [
            Trial.of(case, criteria[case.agent, case.level], answer, redaction)
            for case, answer in zip(cases, answers, strict=True)
        ]
        if again := sum(trial.before is not None for trial in trials):
            note(f"{counted(again, 'recorded answer')} must first be judged by today's criteria.")
        judged = judge_with_progress(judging, [subject for trial in trials for subject in trial.subjects])
        note(f"Spent {amount(settings, judging.usage)}.")
        yield [pair for trial in trials for pair in trial.pairs(judged)]


def _notes(read: "CaseFiles", in_use: set[str], *, has_candidate: bool) -> Iterator[str]:
    if read.repeats:
        yield f"Left out {counted(read.repeats, 'repeated case')}."
    if gone := sorted({name for case in read.cases for name in case.scores} - in_use):
        yield f"The cases have scores by {', '.join(gone)}, which today's settings do not use."
    if has_candidate and (masked := sum(case.masked for case in read.cases)):
        yield (
            f"In {counted(masked, 'case')}, a masked value such as [EMAIL_4kqzmtab] stands where the real "
            "one did, which may break a tool. You can edit the file."
        )


def _answers(bench: "Bench", cases: Sequence["Case"], limits: "Limits") -> list["Answer"]:
    note(f"Sending {counted(len(cases), 'case')} to the candidate. Its tools really run.")
    with progress() as bar:
        task = bar.add_task("Asking the candidate", total=len(cases))
        answers = bench.answers(cases, limits, lambda: bar.advance(task))
    if blind := sum(answer.steps_unseen for answer in answers):
        where = "sent no spans" if bench.otlp else "can send its spans to --otlp-port"
        note(
            f"{counted(blind, 'recorded answer')} used tools or passages, and the judge sees none behind the "
            f"new ones. The candidate {where}."
        )
    return answers


def print_pairs(pairs: Sequence["Pair"], *, has_candidate: bool) -> None:
    from otel_eval_forwarder.replay.pairs import Status, Totals

    by_case = defaultdict[int, list["Pair"]](list)
    for pair in pairs:
        by_case[id(pair.case)].append(pair)
    titles = {
        Status.FIXED: "Fixed" if has_candidate else "Failed before, and pass now",
        Status.FAILING: "Still failing" if has_candidate else "",
        Status.NEW_FAILURE: "Failing, with no earlier verdict",
        Status.BROKEN: "Broke" if has_candidate else "Passed before, and fail now",
        Status.DISPUTED: "Unknown: the judge repeats the verdict that a person overruled",
    }
    for status, title in titles.items():
        listed = [own for some in by_case.values() if (own := [p for p in some if p.status == status])]
        if listed and title:
            typer.secho(f"{title} ({len(listed)})\n", bold=True)
            for own in listed:
                _print_case(own, has_candidate=has_candidate)
    if unjudged := Counter((pair.why, id(pair.case)) for pair in pairs if pair.unjudged):
        typer.secho(f"Not judged ({len({case for _, case in unjudged})})\n", bold=True)
        for why, count in Counter(why for why, _ in unjudged).most_common():
            first = next(pair for pair in pairs if pair.unjudged and pair.why == why)
            others = f" and {count - 1:,} more" if count > 1 else ""
            typer.echo(f"  {plain(first.case.place)}{others}: {_brief(why)}")
        typer.echo()
    if has_candidate:
        _print_totals(Totals.of(pairs))
    else:
        _print_agreement(pairs)


def _print_case(pairs: Sequence["Pair"], *, has_candidate: bool) -> None:
    first = pairs[0]
    lines = [("Before", first.recorded_answer), ("Now", first.answer)] if has_candidate else []
    typer.echo(f"  {_brief(first.request)}\n    {'Case:':<8}{plain(first.case.place)}")
    for label, text in lines or [("Answer", first.answer)]:
        typer.echo(f"    {label + ':':<8}{_brief(text) or '(none)'}")
    for pair in pairs:
        person = " (a person's)" if pair.before.by_person else ""
        verdicts = f"{pair.before.verdict or 'no verdict'}{person}, now {pair.after.verdict}"
        typer.echo(f"    {plain(pair.evaluator)}: {verdicts}. {_brief(pair.why)}")
    typer.echo()


def _brief(text: str) -> str:
    return shortened(plain(text[: 4 * _SHOWN_CHARACTERS]), _SHOWN_CHARACTERS)


def _print_totals(totals: Sequence["Totals"]) -> None:
    print_table(
        (
            "Evaluator",
            "Passed before",
            "Pass now",
            "Fixed",
            "Still failing",
            "Broke",
            "Skipped",
            "Not judged",
        ),
        (
            (
                each.evaluator,
                _share(each.count(before="pass"), each.count(before="pass") + each.count(before="fail")),
                _share(each.passed, each.judged),
                each.fixed,
                each.count("fail", "fail"),
                each.broken,
                each.count(after="skipped"),
                each.total - each.judged - each.count(after="skipped"),
            )
            for each in totals
        ),
    )


def _print_agreement(pairs: Sequence["Pair"]) -> None:
    """The new verdicts are held against people's, and apart from those, against the recorded judge's."""
    from otel_eval_forwarder.replay.pairs import Totals

    rows = []
    for whose, by_person in (("people", True), ("the recorded judge", False)):
        for each in Totals.of(pair for pair in pairs if pair.before.by_person == by_person):
            caught, kept = each.count("fail", "fail"), each.count("pass", "pass")
            if compared := caught + kept + each.fixed + each.broken:
                agreed, alarms = _share(caught + kept, compared), _share(each.broken, kept + each.broken)
                rows.append((each.evaluator, whose, agreed, _share(caught, caught + each.fixed), alarms))
    print_table(
        ("Evaluator", "Pass now", "Skipped"),
        ((t.evaluator, _share(t.passed, t.judged), t.count(after="skipped")) for t in Totals.of(pairs)),
    )
    if rows:
        typer.echo()
        print_table(("Evaluator", "Held against", "Agreement", "Failures caught", "False alarms"), rows)


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({percent(part / whole)})" if whole else percent(None)


def conclude(pairs: Sequence["Pair"], fail_under: float | None, *, has_candidate: bool) -> None:
    """Says what the pairs show. Only a whole replay with nothing against it ends without an error."""
    from otel_eval_forwarder.replay.pairs import Totals, under, worse

    totals = Totals.of(pairs)
    against = [
        f"The candidate is worse on {each.evaluator}: it broke {counted(each.broken, 'case')} and fixed "
        f"{each.fixed:,}, which is more than a judge's noise explains."
        for each in worse(totals)
        if has_candidate
    ] + [
        f"{each.evaluator} passes {_share(each.passed, each.judged)}, under {percent(fail_under)}."
        for each in under(totals, fail_under)
    ]
    if missing := len({id(pair.case) for pair in pairs if pair.unjudged}):
        why = next(pair.why for pair in pairs if pair.unjudged)
        gap = f"{counted(missing, 'case')} could not be judged. The first: {_brief(why)}"
    elif lost := [each.evaluator for each in totals if each.lost and has_candidate]:
        gap = f"{', '.join(lost)} judged the recorded answers, but skipped all of the new ones."
    else:
        gap = "" if any(each.judged for each in totals) else "Every evaluator skipped every case."
    if against:
        raise FailedCheckError(" ".join([*against, gap]).strip())
    if gap:
        raise ForwarderError(f"The replay proves nothing yet. {gap}")
    if has_candidate:
        note(_outcome(pairs))


def _outcome(pairs: Sequence["Pair"]) -> str:
    def cases(*wanted: str) -> set[int]:
        return {id(pair.case) for pair in pairs if pair.status in wanted}

    failing, broken = cases("failing", "new_failure", "broken"), cases("broken")
    fixed, total = len(cases("fixed") - failing - cases("disputed")), len({id(pair.case) for pair in pairs})
    disputed = len(cases("disputed"))
    unread = f" Read the {counted(disputed, 'case')} that the judge cannot decide." if disputed else ""
    if not failing:
        others = "other case" if disputed else "case"
        return f"No {others} of {total:,} fails. The candidate fixed {fixed:,} and broke none.{unread}"
    noise = " That is too few to tell from a judge's noise." if broken else ""
    return (
        f"Of {counted(total, 'case')}, {len(failing):,} still fail. The candidate fixed {fixed:,} and broke "
        f"{len(broken):,}.{noise}{unread} --fail-under sets a pass rate that it must reach."
    )
