"""A folder that is ready for a bug report. It runs where trtconform is not installed."""

import dataclasses
import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trtconform._util import npy, tensors
from trtconform.backends import sessions
from trtconform.backends.cpu.backend import open_engine
from trtconform.backends.tensorrt.recipes import recipe_for
from trtconform.case import Case
from trtconform.compare.heat import largest_error
from trtconform.compare.limits import CEILINGS
from trtconform.errors import InputError, TrtconformError
from trtconform.graph import saving, walk
from trtconform.graph.retype import retype
from trtconform.graph.signature import Signature, profile_for
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult, Evidence
from trtconform.plugins import catalog
from trtconform.prepare.build import build_options
from trtconform.prepare.profiles import profiles_of
from trtconform.prepare.sharding import steps_on, unrolled
from trtconform.prepare.typing import typed_for
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.reporting.environment import describe
from trtconform.reporting.markdown import block, plain
from trtconform.target import shipping

_SCRIPT = '''"""Builds model.onnx with TensorRT, runs it on inputs.npz and holds the outputs against expected.npz.

Usage: python reproduce.py [PLUGIN.py | PLUGIN.so]...
"""

import sys
from pathlib import Path

from trtconform_target.target.reproducing import main

sys.exit(main(Path(__file__).parent, sys.argv[1:]))
'''

_LISTED_NODES = 40
_LONGEST_NAME = 16


class Control(NamedTuple):
    """A case that is like the failing one, and passes."""

    case: Case
    precision: Precision
    description: str


def write(
    folder: Path, case: Case, precision: Precision, result: CaseResult, backend: str, control: Control | None = None
) -> None:
    """The folder is replaced whole, once the new one is complete."""
    case = typed_for(case, backend)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as name:
            draft = Path(name, "new")
            errors = _fill(draft, case, precision, result, backend)
            if control:
                like_it = typed_for(control.case, backend)
                _fill(draft / "control", like_it, control.precision, _passing(control, backend), backend)
            (draft / "versions.json").write_text(json.dumps(environment := describe(backend), indent=1))
            story = _story(case, precision, result, errors, environment, control)
            (draft / "README.md").write_text("\n\n".join(story) + "\n", encoding="utf-8")
            if folder.exists():
                folder.rename(Path(name, "old"))
            draft.rename(folder)
    except OSError as error:
        raise InputError(
            f"cannot write {folder}: {error.strerror}. Choose a writable folder with free space."
        ) from None


def _save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """In order, since a tensor's name may be one that numpy.savez cannot take."""
    np.savez(path, *map(npy.portable, arrays.values()))


def _passing(control: Control, backend: str) -> CaseResult:
    steps = steps_on(control.case)
    result = CaseResult(failed_step=len(steps) - 1)
    if backend == "tensorrt":
        exact = evaluate(unrolled(control.case).graph, steps[-1].sample.inputs).values
        return result.replace(evidence=Evidence({}, exact, wrong=(), headroom=1.0, deviation=0.0))
    return result


def _rounded(case: Case, precision: Precision, inputs: tensors.Tensors) -> tensors.Tensors | None:
    """Dithered, as in the budget: a correct engine does not compute a quantized graph exactly."""
    try:
        typed = retype(case.graph, precision, keep_fp32=case.keep_fp32).graph
        return open_engine(typed, precision, dithered=True).run(inputs)
    except TrtconformError:  # a node test of an operator that ONNX Runtime lacks
        return None


def _generous(expected: np.ndarray, rounded: np.ndarray, precision: Precision) -> float:
    """For a control, which the error budget has passed, and the script cannot hold to that."""
    if not tensors.is_float(expected.dtype):
        return 0.5
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return min(100 * largest_error(rounded, expected) or math.inf, CEILINGS[precision] * largest)


def _fill(folder: Path, case: Case, precision: Precision, result: CaseResult, backend: str) -> dict[str, "_Errors"]:
    folder.mkdir()
    weakly_typed = case.builder.weakly_typed
    typed = case.graph if weakly_typed else retype(case.graph, precision, keep_fp32=case.keep_fp32).graph
    saving.save(typed, folder / "model.onnx")
    (folder / "reproduce.py").write_text(_SCRIPT)
    shipping.copy_to(folder)
    steps = steps_on(case)[: result.failed_step + 1]  # the fault may need the context's history
    *earlier, inputs = (Signature.of(typed).conform(step.sample.inputs) for step in steps)
    _save(folder / "inputs.npz", inputs)
    for index, arrays in enumerate(earlier):
        _save(folder / f"earlier{index}.npz", arrays)
    errors = {}
    limits: dict[str, float | None] = {}
    if evidence := result.evidence:
        expected = evidence.expected
        rounded = _rounded(unrolled(case), precision, inputs) or expected
        _save(folder / "expected.npz", expected)
        if result.failed:
            _save(folder / "actual.npz", {name: evidence.outputs[name] for name in expected})
            errors = {
                name: _Errors(largest_error(evidence.outputs[name], wanted), largest_error(rounded[name], wanted))
                for name, wanted in expected.items()
            }
            limits = {name: error.limit if name in evidence.wrong else None for name, error in errors.items()}
        else:
            limits = {name: _generous(wanted, rounded[name], precision) for name, wanted in expected.items()}
    release = sessions.release()
    settings = {
        "module": release.module if release else "",
        "recipe": dataclasses.asdict(recipe_for(typed, build_options(case, precision, profiles_of(case)))),
        "inputs": list(inputs),
        "outputs": list(Signature.of(typed).outputs),
        "earlier": len(earlier),
        "profile_of_each_run": [profile_for(profiles_of(case), step.sample.inputs, step.profile) for step in steps],
        "limits": limits,
        "ranks": case.ranks,
        "tf32": precision == Precision.TF32 or case.builder.allows_tf32,
        "runs": backend == "tensorrt",
    }
    (folder / "settings.json").write_text(json.dumps(settings, indent=1))
    return errors


class _Errors(NamedTuple):
    """An output's largest."""

    engine: float
    rounded: float

    @property
    def limit(self) -> float:
        """Between the two."""
        return (
            min(math.sqrt(self.rounded * self.engine), 100 * self.rounded)
            if self.rounded
            else min(self.engine / 2, 0.5)
        )


def _listing(graph: ir.Graph) -> Iterator[str]:
    """The first nodes, a line each. Long names of tensors give way to short ones."""
    short: dict[ir.Value, str] = {}

    def name(value: ir.Value | None) -> str:
        if value is None or len(walk.name_of(value)) <= _LONGEST_NAME:
            return walk.name_of(value)
        producer = value.producer()
        kind = producer.op_type.lower() if producer else "weight" if value.is_initializer() else "input"
        return short.setdefault(value, f"{kind}_{len(short) + 1}")

    for node in list(graph)[:_LISTED_NODES]:
        operands = ", ".join(map(name, node.inputs))
        yield f"{', '.join(map(name, node.outputs))} = {node.op_type}({operands})"


def _story(
    case: Case,
    precision: Precision,
    result: CaseResult,
    errors: Mapping[str, _Errors],
    environment: Mapping[str, Any],
    control: Control | None,
) -> Iterator[str]:
    ranks = case.ranks
    gpus = ", ".join(each["name"] for each in environment["gpus"])
    where = f"On {gpus}, driver {environment['driver']}" if gpus else "With no GPU"
    yield f"# {environment['tensorrt']}: {result.status} in {precision}"
    typing = "weakly" if case.builder.weakly_typed else "strongly"
    yield f"{where}, in a {typing} typed network. versions.json has the other versions."
    yield block("\n".join(_listing(case.graph.graph)))
    yield block(result.message)
    if errors:
        rows = [f"| {plain(name)} | {each.engine:.3g} | {each.rounded:.3g} |" for name, each in errors.items()]
        yield "\n".join(
            ["| Output | TensorRT's largest error | That of rounding each node's result |", "|---|---|---|", *rows]
        )
        yield "expected.npz has the graph's outputs computed in float64, and actual.npz TensorRT's."
    if result.failed_step:
        yield "The same execution context first runs the inputs in earlier*.npz."
    plugins = sorted({node.op_type for node in catalog.candidates(case.graph)})
    yield "This needs only TensorRT and NumPy. It exits with 0 only if the fault is gone."
    if ranks > 1:
        yield "For its collectives it also needs mpi4py and nccl4py. Ranks share a GPU if there are too few."
    launcher = f"mpiexec -n {ranks} " if ranks > 1 else ""
    yield block(f"{launcher}python reproduce.py{' PLUGIN.py|PLUGIN.so' if plugins else ''}")
    if plugins:
        yield f"The file that it is given must register the creators of {', '.join(map(plain, plugins))}."
    if control:
        yield f"The same script passes in control/, which is {plain(control.description)}."
    yield "The arrays in each .npz are in the order of the model's inputs or outputs, with bf16 widened to float32."
