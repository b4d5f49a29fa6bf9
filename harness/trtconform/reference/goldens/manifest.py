"""The golden format: a JSON manifest, and the .npy files that it names."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from trtconform.compare.budget import Budget
from trtconform.compare.expected import Expectation, ExpectedOutput, Ties
from trtconform.compare.scan import Noise
from trtconform.compare.sketch import Sketch
from trtconform.precision import Precision
from trtconform.summation import Summation

FORMAT = 1
Json = dict[str, Any]


def seal(manifest: Mapping[str, Any]) -> str:
    """A hash of the manifest's content, so that an edited budget shows. Line endings and indentation do not count."""
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def encode(expectation: Expectation, keep: Callable[[str, str, np.ndarray], Json]) -> Json:
    """`keep` stores one array, given its output and role, and returns its entry."""
    outputs = {}
    for name, output in expectation.outputs.items():
        entry: Json = {"shape": list(output.shape), "dtype": output.dtype.name, "axes": list(output.axes)}
        arrays = {"oracle": output.values}
        if output.sketch:
            stored = np.float64 if output.dtype == np.float64 else np.float32
            arrays = {role: values.astype(stored) for role, values in vars(output.sketch).items()}
        if output.budget:
            noise = output.budget.noise
            arrays["log2-row-noise"] = np.log2(noise.rows).astype(np.float16)
            arrays["log2-column-factor"] = np.log2(noise.columns).astype(np.float16)
            figures = {"relative_noise": noise.relative, **vars(output.budget)}
            entry["budget"] = {
                key: _number(value)
                for key, value in figures.items()
                if key not in ("noise", "summation") and value is not None
            }
            entry["summation"] = vars(output.budget.summation)
        if output.ties:
            arrays |= {"scores": output.ties.scores, "tie-margins": output.ties.margins}
            entry["ranked_axis"] = output.ties.axis
        outputs[name] = entry | {"files": {role: keep(name, role, values) for role, values in arrays.items()}}
    return {
        "precision": expectation.precision,
        "oracle": expectation.oracle,
        "unfit": expectation.unstable,
        "outputs": outputs,
    }


def decode(manifest: Json, fetch: Callable[[Json], np.ndarray]) -> Expectation:
    outputs = {}
    for name, entry in manifest["outputs"].items():
        arrays = {role: fetch(file) for role, file in entry["files"].items()}
        output = ExpectedOutput(
            shape=tuple(entry["shape"]),
            dtype=np.dtype(getattr(ml_dtypes, entry["dtype"], entry["dtype"])),
            axes=tuple(entry["axes"]),
            values=arrays.get("oracle"),
            sketch=Sketch(arrays["rows"], arrays["projections"]) if "rows" in arrays else None,
            ties=Ties(arrays["scores"], entry["ranked_axis"], arrays["tie-margins"]) if "scores" in arrays else None,
        )
        if "budget" in entry:
            figures: Json = {key: np.inf if value is None else value for key, value in entry["budget"].items()}
            rows, columns = (2 ** arrays[role].astype(np.float64) for role in ("log2-row-noise", "log2-column-factor"))
            budget = Budget(
                Noise(rows, columns, figures.pop("relative_noise")),
                summation=Summation(**entry["summation"]),
                **figures,
            )
            output = dataclasses.replace(output, budget=budget)
        outputs[name] = output
    return Expectation(Precision(manifest["precision"]), outputs, manifest["oracle"], manifest["unfit"])


def _number(value: float) -> float | None:
    """JSON has no infinity."""
    if isinstance(value, int):
        return value
    return float(f"{value:.5g}") if np.isfinite(value) else None
