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
import onnx

from trtconform import npy, tensors
from trtconform.backends import machine
from trtconform.backends.cpu.backend import open_engine
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graphs import weights
from trtconform.graphs.retype import retype
from trtconform.graphs.signature import Signature
from trtconform.plugins import catalog
from trtconform.precision import Precision
from trtconform.reporting.environment import describe
from trtconform.reporting.markdown import block, plain
from trtconform.triage.attempts import Outcome

SCRIPT = Path(__file__).with_name("reproduce.py")


def write(folder: Path, case: Case, precision: Precision, outcome: Outcome, backend: str) -> None:
    """The folder is replaced whole, once the new one is complete."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as name:
            (draft := Path(name, "new")).mkdir()
            _fill(draft, case, precision, outcome, backend)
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


def _fill(folder: Path, case: Case, precision: Precision, outcome: Outcome, backend: str) -> None:
    typed = retype(case.model, precision, keep_fp32=case.keep_fp32).model
    weights.save(typed, folder / "model.onnx")
    shutil.copy(SCRIPT, folder)
    inputs = Signature.of(typed).conform(case.samples[outcome.sample].inputs)
    _save(folder / "inputs.npz", inputs)
    for index, sample in enumerate(case.samples[: outcome.sample]):  # the fault may need the context's history
        _save(folder / f"earlier{index}.npz", Signature.of(typed).conform(sample.inputs))
    errors = {}
    if outcome.expectation:
        expected = {name: tensors.to_host(each.values) for name, each in outcome.expectation.outputs.items()}
        honest = open_engine(typed, precision).run(inputs)
        _save(folder / "expected.npz", expected)
        _save(folder / "actual.npz", {name: outcome.outputs[name] for name in expected})
        errors = {
            name: _Errors(_worst(outcome.outputs[name], wanted), _worst(honest[name], wanted))
            for name, wanted in expected.items()
        }
    settings = {
        "module": machine.tensorrt_module(),
        "inputs": list(inputs),
        "earlier": outcome.sample,
        "limits": {name: each.limit if name in outcome.wrong else None for name, each in errors.items()},
        "profiles": [
            {name: dataclasses.astuple(span) for name, span in each.items()} for each in case.shape_profiles()
        ],
        "values": case.value_ranges(),
        "tf32": precision == Precision.TF32,
        "builder": dataclasses.asdict(case.builder),
        "runs": backend == "tensorrt",
    }
    (folder / "settings.json").write_text(json.dumps(settings, indent=1))
    (folder / "versions.json").write_text(json.dumps(environment := describe(backend), indent=1))
    (folder / "README.md").write_text("\n\n".join(_story(typed, precision, outcome, errors, environment)) + "\n")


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
    model: onnx.ModelProto,
    precision: Precision,
    outcome: Outcome,
    errors: Mapping[str, _Errors],
    environment: Mapping[str, Any],
) -> Iterator[str]:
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
    plugins = sorted({node.op_type for node in catalog.candidates(model)})
    yield "This needs TensorRT, NumPy and, to run the engine, torch. It exits with 0 only if the fault is gone."
    yield block("python reproduce.py" + " PLUGIN.py|PLUGIN.so" * bool(plugins))
    if plugins:
        yield f"The file that it is given must register the creators of {', '.join(map(plain, plugins))}."
    yield "The arrays in each .npz are in the order of the model's inputs or outputs, with bf16 widened to float32."


def _worst(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return np.inf
    got, wanted = tensors.wide(actual), tensors.wide(expected)
    with np.errstate(invalid="ignore"):
        errors = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, np.abs(got - wanted))
    return float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))
