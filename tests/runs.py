"""Results as a run writes them, for the tests of what reads them."""

import numpy as np

from trtconform.reporting.environment import describe
from trtconform.reporting.results import Results, make_entry

ENVIRONMENT = describe("cpu") | {"backend": "tensorrt", "gpus": [{"name": "G", "capability": "9.0"}], "tensorrt": "1"}


def timing(seconds=1e-3, machine=1.0, spread=0.01, rounds=200, seed=0, **more):
    noise = np.random.default_rng(seed).lognormal(0, spread, (2, rounds))
    times = seconds * machine * noise[0]
    return {
        "clock": "CUDA events",
        "median": float(np.median(times)),
        "seconds": times.tolist(),
        "l2": "warm",
        "device_bytes": 10**7,
        "control": (1e-4 * machine * noise[1]).tolist(),
    } | more


def released_check(sample="one", output="y", headroom=0.6):
    facts = {"rank": 0, "against": "golden", "passed": True, "usage": {}}
    return facts | {"sample": sample, "output": output, "headroom": headroom}


def check(sample="one", output="y", headroom=0.6, **more):
    facts = {"subject": "output", "error": 3e-4, "tolerance": None, "judged": True, "failure": None, "message": None}
    return released_check(sample, output, headroom) | facts | more


def entry(name="test_a[fp16-1rank]", outcome="passed", headroom=0.6, **more):
    record = {"workload": "model", "precision": "fp16", "backend": "tensorrt", "timing": timing()}
    record["checks"] = [check(headroom=headroom)]
    return make_entry(f"suite.py::{name}", outcome, None if outcome == "passed" else "why", 1.0, record) | more


def without_checklist(test):
    """As the first release wrote it."""
    return {name: value for name, value in test.items() if name != "checklist"}


def plain_test():
    return make_entry("test_own.py::test_own", "passed", None, 1.0, None)


def finished(*tests):
    return Results(ENVIRONMENT, finished=True, exit_code=0, tests=list(tests or [entry()]))


def run(*tests, **more):
    return finished(*tests).as_json() | more


def node_test(name, operator, precision="fp16", result="passed", outcome=None):
    outcome = outcome or {"passed": "passed", "unsupported": "skipped"}.get(result, "failed")
    error = {"kind": "Nonconforming", "failure": result, "text": result} if outcome in ("failed", "xfailed") else None
    facts = {"workload": None, "timing": None, "precision": precision, "error": error}
    return entry(
        f"test_operator[{name}-{precision}]", outcome, conformance={"result": result, "operator": operator}, **facts
    )
