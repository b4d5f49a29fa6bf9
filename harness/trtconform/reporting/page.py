"""The results as one HTML page that needs nothing else. Its script, page.js, puts all text in as text."""

import json
from pathlib import Path
from string import Template

from trtconform.reporting import checklist_table, dataset_views, digest, evidence, kernel_views, operators
from trtconform.reporting.environment import flattened, run_headline
from trtconform.reporting.results import FAILURES, Json, cause

_HERE = Path(__file__).parent
_LONGEST_MESSAGE = 6000
_MOST_CHECKS = 40
_DATASET_VIEWS = (dataset_views.table, dataset_views.lines, dataset_views.changed)


def render(results: Json) -> str:
    """The text of report.html."""
    gate = results.get("gate")
    changes = gate["timings"] if gate else {}
    data = {
        "verdict": digest.verdict(results),
        "tally": digest.tally(results),
        "headline": run_headline(results),
        "started": results["started"],
        "environment": flattened(results["environment"]),
        "gate": gate and {"verdict": gate["verdict"], "lines": list(digest.gate_lines(gate))},
        "grid": digest.grid(results["tests"]),
        "datasets": [list(view(results["tests"])) for view in _DATASET_VIEWS],
        "operators": operators.matrix(results["tests"]),
        "totals": operators.totals(results["tests"]),
        "remarks": list(digest.remarks(results)),
        "tests": [_test(test, changes.get(test["id"])) for test in results["tests"]],
    }
    return Template((_HERE / "page.html").read_text(encoding="utf-8")).substitute(
        style=(_HERE / "page.css").read_text(encoding="utf-8"),
        script="".join((_HERE / name).read_text(encoding="utf-8") for name in ("decoding.js", "layers.js", "page.js")),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _test(test: Json, change: Json | None) -> Json:
    entry = {key: test.get(key) for key in ("id", "outcome", "workload", "precision", "ranks", "backend", "rerun")}
    sharding = [f"sharding: {test['sharding']}"] if test.get("sharding") else []
    entry["notes"] = [*sharding, *digest.notes([test])]
    if operator := operators.operator(test):
        entry |= {
            "operator": operator,
            "result": test["conformance"]["result"],
            "constants": test["conformance"].get("constants", []),
        }
    entry["checklist"] = [] if operator else checklist_table.rows(test)
    checks = sorted(evidence.of_values(test), key=lambda check: (check["passed"], check["headroom"] or 0))
    entry["checks"] = [_check(check, test) for check in checks[:_MOST_CHECKS]]
    entry["more_checks"] = max(0, len(checks) - _MOST_CHECKS)
    entry["layers"] = kernel_views.for_page(test)
    entry["decoding"] = test.get("decoding") or []
    entry["judged"] = bool(evidence.judged(test))
    entry["builds"] = [
        [build.get(key) for key in ("plan", "origin", "build_seconds", "plan_bytes")] for build in test["builds"][:1]
    ]
    if test["outcome"] != "passed":
        entry["cause"] = cause(test)[:_LONGEST_MESSAGE]
        entry["known"] = test["message"] if test["outcome"] == "xfailed" else None
        entry["message"] = (test["message"] or "")[-_LONGEST_MESSAGE:] if test["outcome"] in FAILURES else None
    else:
        entry["headroom"] = evidence.headroom(test)
        entry["error"] = evidence.error(test)
    if digest.timed([test]):
        ordered = sorted(test["timing"]["seconds"])
        entry["timing"] = {
            name: value for name, value in test["timing"].items() if name not in ("seconds", "control")
        } | {
            "rounds": len(ordered),
            "quantiles": [float(f"{ordered[round(at / 40 * (len(ordered) - 1))]:.5g}") for at in range(41)],
            "shared": digest.is_shared(test),
            "name": digest.short_id(test),
            "change": change,
        }
    return entry


def _check(check: Json, test: Json) -> Json:
    entry = {key: check[key] for key in ("output", "sample", "against", "rank", "heat") if key in check}
    if not check["passed"]:
        return entry | {"result": "failed", "error": check.get("error")}
    if not check.get("judged", True):
        return entry | {"result": "not judged"}
    headroom = check["headroom"] if evidence.has_headroom(test) else None
    return entry | {"result": "passed", "error": check.get("error"), "headroom": headroom}
