"""Naming the finding that a failure of TensorRT matches."""

import os
import shlex
from pathlib import Path

from trtconform.case import Case
from trtconform.findings.matching import Match, Symptoms, matches
from trtconform.graph.sampled_shapes import SampledShapes
from trtconform.model.kernel_verdict import LayersVerdict
from trtconform.model.precision import Precision
from trtconform.status import Status

_MOST_MATCHES = 3


def shapes_of(case: Case) -> SampledShapes:
    """For the case's steps, in their order."""
    return SampledShapes(case.graph, [step.sample.inputs for step in case.all_steps])


def findings_for(
    case: Case, precision: Precision, release: str | None, status: Status, text: str, kernels: LayersVerdict | None
) -> list[Match]:
    """Those that fit a failure with this `text`, and this verdict on its kernels."""
    wrong = kernels.wrong_nodes if kernels else set()
    return matches(Symptoms(release, precision.compute, status, text, wrong), shapes_of(case))[:_MOST_MATCHES]


def fix_command(case: Case, precision: Precision) -> str:
    """The command that looks for a cure; empty for a case that it does not take."""
    if case.came_sharded or case.shard or case.sharding or case.engine:
        return ""
    path = Path(case.source if type(case) is Case and isinstance(case.source, str | os.PathLike) else "MODEL.onnx")
    path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    words = ["trtconform", "fix", str(path), "--precision", precision, "--out", f"{path.stem}-fixed.onnx"]
    return f"{shlex.join(words)}, with your other options"
