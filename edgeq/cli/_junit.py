"""Verdicts as JUnit XML: a suite for each device, and a case for each measure."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from edgeq.ota.names import printable
from edgeq.quality.gating.verdict import Verdict

# An inconclusive measure is an error and not a skip, since CI must not go green on it.
_TAGS = {"passed": "system-out", "failed": "failure", "inconclusive": "error"}


def junit_xml(model: str, verdicts: Mapping[str, Verdict]) -> bytes:
    suites = Element("testsuites", name=printable(model))
    for device, verdict in verdicts.items():
        outcomes = [measure.outcome for measure in verdict.measures]
        name = printable(f"{model} on {device}")
        suite = SubElement(
            suites,
            "testsuite",
            name=name,
            tests=str(len(outcomes)),
            failures=str(outcomes.count("failed")),
            errors=str(outcomes.count("inconclusive")),
        )
        for measure in verdict.measures:
            case = SubElement(suite, "testcase", classname=name, name=printable(measure.name))
            result = SubElement(case, _TAGS[measure.outcome])
            result.text = printable(measure.text)
            if measure.outcome != "passed":
                result.set("message", result.text)
    indent(suites)
    document: bytes = tostring(suites, encoding="utf-8", xml_declaration=True)
    return document
