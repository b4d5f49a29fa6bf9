"""``trtconform check`` on published models: ``python -m benchmarks.first_command FOLDER [--held-out] [CHECK OPTIONS]``.

It fetches the models into FOLDER, which takes pip and huggingface_hub, and keeps the output of each check there.
The models are taken to be correct. So a failed build in fp32 is a false alarm, unless TensorRT alone also refuses the
untouched file. Outputs that fail are one too, unless the message puts them down to the precision.
"""

import argparse
import collections
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import onnx

from benchmarks.published import DEVELOPMENT, HELD_OUT

VERDICT = "passed"
REFUSAL = "TensorRT's refusal"
REFUSED_TYPE = "refused in this type"
UNFIT = "too inaccurate in this type"
ASKED = "asked for inputs"
NO_VERDICT = "no verdict"
FALSE_ALARM = "FALSE ALARM"
SECONDS = 1800
CONV_TRANSPOSE_IN_BF16 = r"Could not infer output types for operation: +\d+: deconv"
"""The log of the finding ``transposed_convolution_in_bf16``."""

BUILD_ALONE = """
import json, sys
import tensorrt_rtx as trt
logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
builder = trt.Builder(logger)
network = builder.create_network()
parser = trt.OnnxParser(network, logger)
if not parser.parse_from_file(sys.argv[1]):
    sys.exit(1)
config = builder.create_builder_config()
profile = builder.create_optimization_profile()
for name, (_, largest) in json.loads(sys.argv[2]).items():
    profile.set_shape(name, largest, largest, largest)
config.add_optimization_profile(profile)
sys.exit(builder.build_serialized_network(network, config) is None)
"""
"""Builds a file with no part of trtconform, for one shape that ONNX Runtime has run."""


def builds_alone(model, test):
    (profile, *_) = [profile for item in test["checklist"] for profile in item.get("profiles", ())] or [{}]
    command = [sys.executable, "-c", BUILD_ALONE, str(model), json.dumps(profile)]
    return subprocess.run(command, capture_output=True, timeout=SECONDS).returncode == 0


def of_one_precision(model, outputs, build):
    """From the entries of ``test_outputs`` and ``test_builds`` in results.json."""
    if outputs["outcome"] != "passed":
        if "TensorRT is not at fault" in (outputs["message"] or ""):
            return UNFIT
        return NO_VERDICT if (outputs["error"] or {}).get("failure") == "not judged" else FALSE_ALARM
    if build["outcome"] != "failed":
        return VERDICT
    if not builds_alone(model, build):
        return REFUSAL
    lacks_the_type = build["precision"] != "fp32" and build["error"]["failure"] == "unsupported"
    is_known = build["precision"] == "bf16" and re.search(CONV_TRANSPOSE_IN_BF16, build["message"])
    return REFUSED_TYPE if lacks_the_type or is_known else FALSE_ALARM


def outcomes(model, options):
    """By precision."""
    reports = model.parent / "reports" / model.stem
    command = [sys.executable, "-m", "trtconform", "check", str(model), "--report-dir", str(reports), *options]
    try:
        with model.with_suffix(".txt").open("w") as log:
            code = subprocess.run(command, stdout=log, stderr=log, timeout=SECONDS).returncode
    except subprocess.TimeoutExpired:
        return {"all": NO_VERDICT}
    if code == 2 or not (reports / "results.json").exists():
        return {"all": ASKED if code == 2 else FALSE_ALARM}
    by_precision = collections.defaultdict(list)
    for test in json.loads((reports / "results.json").read_text())["tests"]:
        by_precision[test["precision"]].append(test)
    return {precision: of_one_precision(model, *tests) for precision, tests in by_precision.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--held-out", action="store_true", help="the files that no default was tuned on")
    parser.add_argument("--model", action="append", help="only this one")
    arguments, options = parser.parse_known_args()
    counts = collections.defaultdict(collections.Counter)
    for published in HELD_OUT if arguments.held_out else DEVELOPMENT:
        if arguments.model and published.name not in arguments.model:
            continue
        model = published.fetch(arguments.folder)
        start = time.monotonic()
        found = outcomes(model, options)
        for precision, outcome in found.items():
            counts[precision][outcome] += 1
        exporter = onnx.load(model).producer_name or "not named"
        print(f"{published.name:20} {exporter:12} {time.monotonic() - start:5.0f} s  {found}", flush=True)
    for precision, own in counts.items():
        print(precision, dict(own))
    return any(own[FALSE_ALARM] for own in counts.values())


if __name__ == "__main__":
    sys.exit(main())
