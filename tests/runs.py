"""Results as a run writes them, for the tests of what reads them."""

import numpy as np

from trtconform.reporting.environment import describe
from trtconform.reporting.results import Results
from trtconform.result import CaseResult
from trtconform.tools.timing.latency import summarize

ENVIRONMENT = describe("cpu") | {"backend": "tensorrt", "gpus": [{"name": "G", "capability": "9.0"}], "tensorrt": "1"}


def timing(seconds=1e-3, machine=1.0, spread=0.01, rounds=200, seed=0, **more):
    noise = np.random.default_rng(seed).lognormal(0, spread, (2, rounds))
    facts = {
        "clock": "CUDA events",
        "l2": "warm",
        "device_bytes": 10**7,
        "control": (1e-4 * machine * noise[1]).tolist(),
    }
    return summarize((seconds * machine * noise[0]).tolist()) | facts | more


def entry(name="test_a[fp16-1rank]", outcome="passed", headroom=0.6, **more):
    record = CaseResult(workload="model", precision="fp16", backend="tensorrt", timing=timing())
    record.add_check("one", "y", "golden", True, headroom, {})
    message = None if outcome == "passed" else "why"
    return record.as_json() | {"id": f"suite.py::{name}", "outcome": outcome, "message": message, "seconds": 1.0} | more


def run(*tests, **more):
    return Results(ENVIRONMENT, finished=True, exit_code=0, tests=list(tests or [entry()])).as_json() | more


def node_test(name, operator, precision="fp16", result="passed", outcome=None):
    outcome = outcome or {"passed": "passed", "unsupported": "skipped"}.get(result, "failed")
    error = {"kind": "Nonconforming", "failure": result, "text": result} if outcome in ("failed", "xfailed") else None
    facts = {"workload": None, "timing": None, "precision": precision, "error": error}
    return entry(
        f"test_operator[{name}-{precision}]", outcome, conformance={"result": result, "operator": operator}, **facts
    )
