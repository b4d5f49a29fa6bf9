"""A folder that is ready for a bug report, and needs nothing of trtconform."""

import dataclasses
import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtconform import tensors
from trtconform._util import npy
from trtconform.backends import machine
from trtconform.backends.cpu.backend import open_engine
from trtconform.case import Case
from trtconform.compare.expected import Expectation
from trtconform.compare.heat import largest_error
from trtconform.compare.limits import CEILINGS
from trtconform.errors import InputError, TrtconformError
from trtconform.graph import saving
from trtconform.graph.retype import retype
from trtconform.graph.signature import Signature
from trtconform.plugins import catalog
from trtconform.precision import Precision
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.reporting.environment import describe
from trtconform.reporting.markdown import block, plain
from trtconform.status import Status
from trtconform.tools.triage.attempts import Outcome, on_all_ranks, ranks_of

SCRIPT = Path(__file__).with_name("reproduce.py")


class Control(NamedTuple):
    """A case that is like the failing one, and passes."""

    case: Case
    precision: Precision
    description: str


def write(
    folder: Path, case: Case, precision: Precision, outcome: Outcome, backend: str, control: Control | None = None
) -> None:
    """The folder is replaced whole, once the new one is complete."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as name:
            draft = Path(name, "new")
            errors = _fill(draft, case, precision, outcome, backend)
            if control:
                _fill(draft / "control", control.case, control.precision, _passing(control, backend), backend)
            (draft / "versions.json").write_text(json.dumps(environment := describe(backend), indent=1))
            story = _story(case, precision, outcome, errors, environment, control)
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


def _passing(control: Control, backend: str) -> Outcome:
    last = len(control.case.samples) - 1
    if backend != "tensorrt":
        return Outcome(Status.BUILT, sample=last)
    exact = evaluate(on_all_ranks(control.case).graph, control.case.samples[last].inputs).values
    return Outcome(
        Status.PASSED, sample=last, expectation=Expectation.of_values(control.precision, exact, "the oracle")
    )


def _honest(case: Case, precision: Precision, inputs: tensors.Tensors) -> tensors.Tensors | None:
    try:
        return open_engine(retype(case.graph, precision, keep_fp32=case.keep_fp32).graph, precision).run(inputs)
    except TrtconformError:  # a node test of an operator that ONNX Runtime lacks
        return None


def _generous(expected: np.ndarray, honest: np.ndarray, precision: Precision) -> float:
    """For a control, which the error budget has passed, and the script cannot hold to that."""
    if not tensors.is_float(expected.dtype):
        return 0.5
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return min(100 * largest_error(honest, expected) or math.inf, CEILINGS[precision] * largest)


def _fill(folder: Path, case: Case, precision: Precision, outcome: Outcome, backend: str) -> dict[str, "_Errors"]:
    folder.mkdir()
    typed = retype(case.graph, precision, keep_fp32=case.keep_fp32).graph
    saving.save(typed, folder / "model.onnx")
    shutil.copy(SCRIPT, folder)
    inputs = Signature.of(typed).conform(case.samples[outcome.sample].inputs)
    _save(folder / "inputs.npz", inputs)
    for index, sample in enumerate(case.samples[: outcome.sample]):  # the fault may need the context's history
        _save(folder / f"earlier{index}.npz", Signature.of(typed).conform(sample.inputs))
    errors, limits = {}, dict[str, float | None]()
    if outcome.expectation:
        expected = {name: tensors.to_host(each.values) for name, each in outcome.expectation.outputs.items()}
        honest = _honest(on_all_ranks(case), precision, inputs) or expected
        _save(folder / "expected.npz", expected)
        if outcome.failed:
            _save(folder / "actual.npz", {name: outcome.outputs[name] for name in expected})
            errors = {
                name: _Errors(largest_error(outcome.outputs[name], wanted), largest_error(honest[name], wanted))
                for name, wanted in expected.items()
            }
            limits = {name: each.limit if name in outcome.wrong else None for name, each in errors.items()}
        else:
            limits = {name: _generous(wanted, honest[name], precision) for name, wanted in expected.items()}
    settings = {
        "module": machine.tensorrt_module(),
        "inputs": list(inputs),
        "earlier": outcome.sample,
        "limits": limits,
        "ranks": ranks_of(case),
        "profiles": [
            {name: dataclasses.astuple(span) for name, span in each.items()} for each in case.shape_profiles()
        ],
        "values": case.value_ranges(),
        "tf32": precision == Precision.TF32,
        "builder": dataclasses.asdict(case.builder),
        "runs": backend == "tensorrt",
    }
    (folder / "settings.json").write_text(json.dumps(settings, indent=1))
    return errors


class _Errors(NamedTuple):
    """An output's largest."""

    engine: float
    honest: float

    @property
    def limit(self) -> float:
        """Between the two."""
        return (
            min(math.sqrt(self.honest * self.engine), 100 * self.honest) if self.honest else min(self.engine / 2, 0.5)
        )


def _story(
    case: Case,
    precision: Precision,
    outcome: Outcome,
    errors: Mapping[str, _Errors],
    environment: Mapping[str, Any],
    control: Control | None,
) -> Iterator[str]:
    model, ranks = case.model, ranks_of(case)
    gpus = ", ".join(each["name"] for each in environment["gpus"])
    where = f"On {gpus}, driver {environment['driver']}" if gpus else "With no GPU"
    yield f"# {environment['tensorrt']}: {outcome.result} in {precision}"
    yield f"{where}, in a strongly typed network. versions.json has the other versions."
    yield block("\n".join(f"{', '.join(n.output)} = {n.op_type}({', '.join(n.input)})" for n in model.graph.node[:40]))
    yield block(outcome.text)
    if errors:
        rows = [f"| {plain(name)} | {each.engine:.3g} | {each.honest:.3g} |" for name, each in errors.items()]
        yield "\n".join(
            ["| Output | TensorRT's largest error | That of rounding each node's result |", "|---|---|---|", *rows]
        )
        yield "expected.npz has the graph's outputs computed in float64, and actual.npz TensorRT's."
    if outcome.sample:
        yield "The same execution context first runs the inputs in earlier*.npz."
    plugins = sorted({node.op_type for node in catalog.candidates(case.graph)})
    yield "This needs TensorRT, NumPy and, to run the engine, torch. It exits with 0 only if the fault is gone."
    if ranks > 1:
        yield "For its collectives it also needs mpi4py and nccl4py. Ranks share a GPU if there are too few."
    yield block(f"mpiexec -n {ranks} " * (ranks > 1) + "python reproduce.py" + " PLUGIN.py|PLUGIN.so" * bool(plugins))
    if plugins:
        yield f"The file that it is given must register the creators of {', '.join(map(plain, plugins))}."
    if control:
        yield f"The same script passes in control/, which is {plain(control.description)}."
    yield "The arrays in each .npz are in the order of the model's inputs or outputs, with bf16 widened to float32."
