"""The golden format: a JSON manifest, and the .npy files that it names."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trtconform._util import tensors
from trtconform.compare.budget import Budget, SmallValues, Truncation
from trtconform.compare.elements import ElementNoise
from trtconform.compare.expected import Alternatives, Expectation, ExpectedOutput, Pool, Records, Ties
from trtconform.compare.scan import Noise
from trtconform.compare.sketch import Sketch
from trtconform.model.precision import Precision
from trtconform.model.summation import Summation

FORMAT = 1
Json = dict[str, Any]
Arrays = dict[str, np.ndarray]

_TRUNCATIONS = ("truncation", "proportional_truncation")
_SMALL = "small-"


def seal(manifest: Mapping[str, Any]) -> str:
    """A hash of the manifest's content, so that an edited budget shows. Line endings and indentation do not count."""
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def encode(expectation: Expectation, keep: Callable[[str, str, np.ndarray], Json]) -> Json:
    """`keep` stores one array, given its output and role, and returns its entry."""
    outputs = {}
    for name, output in expectation.outputs.items():
        entry: Json = {"shape": list(output.shape), "dtype": output.dtype.name, "axes": list(output.axes)}
        arrays = _sketch_arrays(output.sketch, output.dtype) if output.sketch else {"oracle": output.values}
        if output.budget:
            entry |= _encode_budget(output.budget, output.dtype, arrays, "")
        if output.ties:
            arrays |= {"scores": output.ties.scores, "tie-margins": output.ties.margins}
            entry["ranked_axis"] = output.ties.axis
        if output.alternatives:
            arrays["alternatives"] = output.alternatives.values
            entry["between"] = output.alternatives.between
        if output.open_selection:
            entry["open_selection"] = output.open_selection
        if output.records:
            entry["records"] = _encode_records(output.records, arrays)
        outputs[name] = entry | {"files": {role: keep(name, role, values) for role, values in arrays.items()}}
    return {
        "precision": expectation.precision,
        "oracle": expectation.oracle,
        "unfit": expectation.unstable,
        "outputs": outputs,
    }


def decode(manifest: Json, fetch: Callable[[Json], np.ndarray]) -> Expectation:
    """`fetch` reads one array, given its entry."""
    outputs = {}
    for name, entry in manifest["outputs"].items():
        arrays = {role: fetch(file) for role, file in entry["files"].items()}
        outputs[name] = ExpectedOutput(
            shape=tuple(entry["shape"]),
            dtype=tensors.dtype_named(entry["dtype"]),
            axes=tuple(entry["axes"]),
            values=arrays.get("oracle"),
            sketch=_decode_sketch(arrays),
            budget=_decode_budget(entry, arrays) if "budget" in entry else None,
            ties=Ties(arrays["scores"], entry["ranked_axis"], arrays["tie-margins"]) if "scores" in arrays else None,
            alternatives=Alternatives(arrays["alternatives"], entry["between"]) if "between" in entry else None,
            records=_decode_records(entry["records"], arrays) if "records" in entry else None,
            open_selection=entry.get("open_selection"),
        )
    return Expectation(Precision(manifest["precision"]), outputs, manifest["oracle"], manifest["unfit"])


def _sketch_arrays(sketch: Sketch, dtype: np.dtype, prefix: str = "") -> Arrays:
    stored = np.float64 if dtype == np.float64 else np.float32
    return {prefix + role: values.astype(stored) for role, values in vars(sketch).items()}


def _decode_sketch(arrays: Arrays) -> Sketch | None:
    return Sketch(arrays["rows"], arrays["projections"]) if "rows" in arrays else None


def _encode_budget(budget: Budget, dtype: np.dtype, arrays: Arrays, prefix: str) -> Json:
    """The figures. The arrays are added to `arrays`, with `prefix` before their roles."""
    arrays[f"{prefix}log2-row-noise"] = np.log2(budget.noise.rows).astype(np.float16)
    arrays[f"{prefix}log2-column-factor"] = np.log2(budget.noise.columns).astype(np.float16)
    figures = {"relative_noise": budget.noise.relative, **vars(budget)}
    entry: Json = {
        "budget": {key: _number(value) for key, value in figures.items() if isinstance(value, int | float)},
        "summation": vars(budget.summation),
    }
    for key in _TRUNCATIONS:
        if truncation := getattr(budget, key):
            entry[key] = {figure: _number(value) for figure, value in vars(truncation).items()}
    if elements := budget.elements:
        arrays[f"{prefix}log2-element-noise"] = np.log2(elements.noise).astype(np.float16)
        entry["worst_element"] = _number(elements.worst)
        if elements.positions is not None and elements.values is not None:
            arrays[f"{prefix}element-positions"] = elements.positions.astype(np.int32)
            arrays[f"{prefix}elements"] = elements.values.astype(np.float32)
    if small := budget.small:
        inner = prefix + _SMALL
        arrays[f"{inner}mask"] = np.packbits(small.mask, axis=1)
        if small.sketch:
            arrays |= _sketch_arrays(small.sketch, dtype, inner)
        entry["small"] = _encode_budget(small.budget, dtype, arrays, inner)
    return entry


def _decode_budget(entry: Json, arrays: Arrays) -> Budget:
    rows, columns = (2 ** arrays[role].astype(np.float64) for role in ("log2-row-noise", "log2-column-factor"))
    figures = _numbers(entry["budget"])
    noise = Noise(rows, columns, figures.pop("relative_noise"))
    figures |= {key: Truncation(**_numbers(entry[key])) for key in _TRUNCATIONS if key in entry}
    if "worst_element" in entry:
        own = 2 ** arrays["log2-element-noise"].astype(np.float64)
        kept = {"positions": arrays.get("element-positions"), "values": arrays.get("elements")}
        figures["elements"] = ElementNoise(own, entry["worst_element"], relative=0.0, **kept)
    if "small" in entry:
        inner = {role.removeprefix(_SMALL): array for role, array in arrays.items() if role.startswith(_SMALL)}
        mask = np.unpackbits(inner["mask"], axis=1, count=columns.size).astype(bool)
        figures["small"] = SmallValues(mask, _decode_budget(entry["small"], inner), _decode_sketch(inner))
    return Budget(noise, summation=Summation(**entry["summation"]), **figures)


def _encode_records(records: Records, arrays: Arrays) -> Json:
    pool = records.pool
    arrays |= {"records": records.values, "earliest": pool.earliest, "latest": pool.latest, "required": pool.required}
    if records.noise is not None:
        arrays["field-noise"] = records.noise
    return {"axis": records.axis, "fixed_length": pool.fixed_length, "in_order": pool.in_order}


def _decode_records(entry: Json, arrays: Arrays) -> Records:
    pool = Pool(arrays["earliest"], arrays["latest"], arrays["required"], entry["fixed_length"], entry["in_order"])
    return Records(arrays["records"], entry["axis"], pool, arrays.get("field-noise"))


def _numbers(figures: Json) -> Json:
    return {key: np.inf if value is None else value for key, value in figures.items()}


def _number(value: float) -> float | None:
    """JSON has no infinity."""
    if isinstance(value, int):
        return value
    return float(f"{value:.5g}") if np.isfinite(value) else None
