"""The object behind the ``check_plugin`` fixture."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from trtconform.model.checklist import Check, Subject
from trtconform.model.precision import Precision
from trtconform.model.record import Record
from trtconform.model.samples import Sample
from trtconform.plugins.plugin import Plugin
from trtconform.tools.contract.check import check_plugin
from trtconform.tools.contract.rules import ContractReport, Rule


@dataclass(repr=False)
class CheckPlugin:
    """The type of the ``check_plugin`` fixture: `trtconform.check_plugin` in the test's precision.

    It takes the same arguments, records each rule, and fails the test if one is broken.

    Example:
        >>> def test_contract(check_plugin: CheckPlugin):
        ...     check_plugin(SCALE, [[np.ones((1, 8))], [np.ones((7, 8))]], {"factor": 2.0})
    """

    precision: Precision
    backend: str
    record: Record

    def __call__(
        self,
        plugin: Plugin,
        samples: Sequence[Sample | Sequence[Any]],
        fields: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> ContractReport:
        if self.backend == "cpu" and options.get("device") != "cpu":
            pytest.skip("the contract check needs a GPU")
        report = check_plugin(plugin, samples, fields, **{"precision": self.precision, **options})
        record = self.record
        record.name(f"{plugin.name} contract")
        record.update(backend=self.backend)
        for rule in (*report.kept, *report.broken):
            headroom = -math.inf if rule in report.broken else report.headroom if rule == Rule.VALUES else 1.0
            facts: dict[str, Any] = {"subject": Subject.CONTRACT, "output": str(rule), "against": "contract"}
            record.add_check(Check(**facts, passed=rule not in report.broken, headroom=headroom))
        for rule, why in report.not_checked.items():
            record.note(f"{plugin.name}: the rule '{rule}' was not checked: {why}")
        report.require()
        return report
