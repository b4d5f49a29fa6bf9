"""Writes the tables of docs/evidence/findings.md from findings.toml: ``python -m benchmarks.findings_page``."""

import re
from pathlib import Path

from trtconform.findings.catalog import findings

PAGE = Path(__file__).parents[1] / "docs/evidence/findings.md"


def table(section):
    own = [finding for finding in findings() if finding.section == section]
    has_controls = any(finding.control for finding in own)
    rows = [["Name", "What happens", *["Control"] * has_controls, "Workaround"], ["---"] * (3 + has_controls)]
    rows += [[f"`{each.name}`", each.fault, *[each.control] * has_controls, each.workaround] for each in own]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page():
    """With the first table under each section's heading made anew."""
    text = PAGE.read_text()
    for section in dict.fromkeys(finding.section for finding in findings()):
        found = re.search(rf"^## {re.escape(section)}\n(?:(?!\|).*\n)*((?:\|.*\n)+)", text, re.MULTILINE)
        text = text[: found.start(1)] + table(section) + text[found.end(1) :]
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
