"""The results as JUnit XML."""

import re
from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from trtconform.reporting import digest
from trtconform.reporting.environment import run_headline
from trtconform.reporting.results import NOT_RUN, Json, cause

_TAGS = {"failed": "failure", "error": "error", "skipped": "skipped", "xfailed": "skipped", NOT_RUN: "skipped"}
_ILLEGAL = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def render(results: Json) -> str:
    """A run that did not finish, and a gate that did not pass, are test cases of their own."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="trtconform", timestamp=results["started"])
    SubElement(SubElement(suite, "properties"), "property", name="backend", value=run_headline(results))
    tests = list(results["tests"])
    if not results["finished"]:
        tests.append({"id": "trtconform::run", "outcome": "error", "message": "the run did not finish"})
    if gate := results.get("gate"):
        outcome = {"inconclusive": "error"}.get(gate["verdict"], gate["verdict"])
        lines = "\n".join(f"{level}: {line}" for level, line in digest.gate_lines(gate))
        tests.append({"id": "trtconform::gate", "outcome": outcome, "message": lines})
    for test in tests:
        path, _, name = test["id"].partition("::")
        place = path.removesuffix(".py").replace("/", ".")
        case = SubElement(suite, "testcase", classname=place, name=name or path, time=str(test.get("seconds", 0)))
        if tag := _TAGS.get(test["outcome"]):
            SubElement(case, tag, message=cause(test).partition("\n")[0]).text = test["message"]
    counts = Counter(_TAGS.get(test["outcome"]) for test in tests)
    suite.attrib.update(tests=str(len(tests)), failures=str(counts["failure"]), errors=str(counts["error"]))
    suite.attrib.update(skipped=str(counts["skipped"]), time=f"{sum(test.get('seconds', 0) for test in tests):.3f}")
    text = _ILLEGAL.sub(lambda match: f"#x{ord(match[0]):02X}", ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'
