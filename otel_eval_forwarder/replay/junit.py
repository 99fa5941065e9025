"""A replay as a JUnit report, with a suite for each evaluator and a test for each case."""

import re
from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from otel_eval_forwarder.ledger.states import Verdict
from otel_eval_forwarder.model.text import shortened
from otel_eval_forwarder.replay.pairs import Pair

_NOT_IN_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_COUNTS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def junit_report(pairs: Sequence[Pair]) -> bytes:
    root = Element("testsuites", name="replay")
    suites = defaultdict[str, list[Element]](list)
    for pair in pairs:
        suites[pair.evaluator].append(_test(pair))
    for evaluator, tests in sorted(suites.items()):
        SubElement(root, "testsuite", name=_text(evaluator)).extend(tests)
    for element in (root, *root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for tag, attribute in _COUNTS.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    report: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return report


def _test(pair: Pair) -> Element:
    case, after = pair.case, pair.after
    name = f"{shortened(' '.join(pair.request.split()), 100)} [{case.trace_id}]"
    test = Element("testcase", name=_text(name), classname=_text(f"{case.agent}.{pair.evaluator}"))
    tags: dict[str | None, str] = {Verdict.FAIL: "failure", Verdict.SKIPPED: "skipped"}
    if tag := "error" if pair.unjudged else tags.get(after.verdict):
        result = SubElement(test, tag, message=_text(pair.why), type=pair.change)
        result.text = _text(
            f"Request: {pair.request}\n\n"
            f"Recorded answer ({pair.before.verdict or 'no verdict'}): {pair.recorded_answer}\n\n"
            f"Answer ({after.verdict or 'no verdict'}): {pair.answer}"
        )
    return test


def _text(text: str) -> str:
    return _NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", text)
