"""Turns for the local judge, and a caller that polls it as the driver would."""

import json
import time as real_time
from dataclasses import dataclass

from otel_eval_forwarder.judging.judge import JudgeError, Subject, Submission
from otel_eval_forwarder.ledger.spending import spent_on
from otel_eval_forwarder.model.criteria import Level
from otel_eval_forwarder.otlp.bundles import pack
from tests.support.traffic import agent_span, export, trace_id

DEFINITIONS = [{"type": "function", "name": "lookup", "parameters": {"type": "object"}}]


def case(number, **options):
    turn_id, packed = trace_id(number).hex(), pack(export([agent_span(number, **options)]))
    return Subject(turn_id, "support", lambda: packed, turn_id)


def tool_case(number, text="Where is my order?", result="It ships today.", answer="Today.", tool="lookup"):
    steps = [
        ("assistant", {"type": "tool_call", "id": "c1", "name": tool, "arguments": {"order": 7}}),
        ("tool", {"type": "tool_call_response", "id": "c1", "response": result}),
        ("assistant", {"type": "text", "content": answer}),
    ]
    attributes = {
        "gen_ai.output.messages": json.dumps([{"role": role, "parts": [part]} for role, part in steps]),
        "gen_ai.tool.definitions": json.dumps(DEFINITIONS),
    }
    return case(number, text=text, attributes=attributes)


def until(condition):
    while not (result := condition()):
        real_time.sleep(0.005)
    return result


class MemoryJournal(dict):
    def is_overdrawn(self):
        return False

    def begin(self, turn_id, evaluator, seconds):
        new = (turn_id, evaluator) not in self
        self.setdefault((turn_id, evaluator), None)
        return new

    def finish(self, turn_id, judgement):
        self[turn_id, judgement.evaluator] = judgement

    def cancel(self, turn_id, evaluator):
        del self[turn_id, evaluator]

    def read(self):
        return dict(self)


@dataclass
class Runner:
    judge: object
    ledger: object
    time: object

    def job(self, cases, agent="support"):
        return Submission(
            "key", agent, self.judge.prepare(agent, Level.TURN), cases, self.time.now, MemoryJournal()
        )

    def until_failure(self, job):
        def failure():
            try:
                assert not self.judge.poll(job, job.key).ending
            except JudgeError as error:
                return error

        return until(failure)

    def poll(self, job):
        """Once the calls that can be made have ended. None while the judge is at fault."""
        for _ in range(2):
            until(lambda: not self.judge._pool.busy)
            try:
                report = self.judge.poll(job, job.key)
            except JudgeError:
                report = None
        return report

    def wait(self, job, seconds):
        """Let so much time pass on the test's clock."""
        end = self.time.now + seconds
        while self.time.now < end:
            self.poll(job)
            self.time.advance(
                min(self.judge._pool._gate.seconds_left or seconds, end - self.time.now) + 0.001
            )
        self.poll(job)

    def finish(self, job):
        """Each pause is waited out on the test's clock."""
        while not ((report := self.poll(job)) and report.ending):
            self.time.advance(self.judge._pool._gate.seconds_left + 0.001)
        return report

    @property
    def tests_spent(self):
        """The tokens of test calls, which the judge itself charges to the day."""
        with self.ledger.read() as db:
            return spent_on(db, self.time.now).tokens

    def scores(self, *cases):
        judged = self.finish(self.job(cases)).ending.judged
        return [score for each in cases for score in judged[each.id]]
