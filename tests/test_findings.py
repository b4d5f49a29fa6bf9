"""The shipped patterns and findings, and the known issues that name them."""

import re

import pytest
from packaging.specifiers import SpecifierSet
from projects import CHECKOUT

from benchmarks import findings_page
from fixtures.patterns.composed import COMPOSED
from fixtures.patterns.findings import BY_NODE_TESTS, FINDINGS
from trtconform import Precision
from trtconform.errors import InputError
from trtconform.findings.catalog import findings
from trtconform.prepare.sharding import unrolled
from trtconform.runner.worker import run_on_cpu
from trtconform.status import Status
from trtconform.tools import known_issues
from trtconform.tools.fuzz.recipes import compose
from trtconform.tools.known_issues import FILE_NAME
from trtconform.tools.operators.node_tests import node_tests


def test_every_pattern_and_finding_can_be_judged():
    for name, (steps, shared) in COMPOSED.items():
        assert run_on_cpu(compose(name, *steps, **shared), Precision.FP16).status == Status.PASSED, name
    for finding in FINDINGS:
        faulty, control = (finding.case(faulty=each) for each in (True, False))
        assert (faulty.digest, faulty.keep_fp32, faulty.samples[0].digest) != (
            control.digest,
            control.keep_fp32,
            control.samples[0].digest,
        )
        for case in (faulty, control):
            assert run_on_cpu(unrolled(case), finding.precision).passed, finding.name
    with pytest.raises(InputError, match="takes effect"):
        compose("typo", ("attention", {"mask": "casual"}))


def test_the_shipped_file_names_real_tests_and_every_finding_is_in_it_and_in_the_manual():
    issues = known_issues.read(CHECKOUT / "suites" / FILE_NAME)
    names = {
        *(f"test_operator[{each.name}]" for each in node_tests()),
        *(f"test_pattern[{each}]" for each in COMPOSED),
        *(f"test_fault[{each.name}]" for each in FINDINGS),
    }
    manual = (CHECKOUT / "docs/evidence/findings.md").read_text()
    anchors = {"-".join(re.findall(r"\w+", each.lower())) for each in re.findall("^## (.*)", manual, re.MULTILINE)}
    for issue in issues:
        assert {each for each in issue.tests if each.startswith(("test_op", "test_pa", "test_fa"))} == set(
            issue.names(names)
        )
        assert issue.link.startswith("https://") or issue.link.removeprefix("docs/evidence/findings.md#") in anchors
    assert manual == findings_page.page(), "run python -m benchmarks.findings_page"
    known = {finding.name: finding for finding in findings()}
    assert {*(each.name for each in FINDINGS), *BY_NODE_TESTS} <= known.keys()
    by_name = {issue.name: issue for issue in issues}
    for finding in (each for each in known.values() if each.section != "Refusals"):
        issue = by_name[finding.name]
        assert (issue.tensorrt, issue.failure) == (finding.tensorrt, tuple(finding.failure))
        assert all(SpecifierSet(issue.versions).contains(f"{version}.1") for version in finding.versions)
