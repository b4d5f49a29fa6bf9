"""The rounded run, and repeats of it that show how far the results of correct engines scatter."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform import ops, seeded
from trtconform._util import resources, tensors
from trtconform.backends.cpu.backend import CpuEngine
from trtconform.compare.budget import Budget, measure_budget
from trtconform.compare.elements import ElementNoise, can_be_measured, measure_elements
from trtconform.compare.limits import ONE_ROUNDING
from trtconform.graph import quantized, saving, walk
from trtconform.graph.perturb import Perturber, Site
from trtconform.graph.runtime import in_supported_opset
from trtconform.graph.signature import Signature
from trtconform.graph.types import FLOAT, numpy_type
from trtconform.graph.widen import emulate, emulation_inputs
from trtconform.model.arithmetic import TENSOR_CORES
from trtconform.model.precision import HALF_PRECISIONS, Precision
from trtconform.model.summation import Summation
from trtconform.processes.world import World
from trtconform.reference.oracle import devices
from trtconform.reference.oracle.devices import HOST, Device
from trtconform.reference.oracle.evaluate import Evaluation
from trtconform.reference.oracle.interpreter import Program, Run

Arrays = dict[str, np.ndarray]
Compute = Callable[[Arrays], Arrays]

_SHARE_FOR_A_SESSION = 16
"""Weights that take more than this part of the host's memory in float32 are streamed."""
_MEASURED_ON_THE_DEVICE_FROM = 1 << 19
"""Values of an output."""
_SMALL_BELOW = 64
"""An output of fewer values is too small to show the size of its own errors."""
_REPEATS = range(3, 9)
_WORK_OF_REPEATS = 1e11
"""Multiply-adds. A model that would need more gets the fewest repeats."""
_TRUNCATED_RUNS = 3
_ACCUMULATED_RUNS = 4
_MAGNIFIED = 8
"""The errors of reciprocals are made so many times larger for one run, so that they stand out of its roundings."""
_PEAK = math.sqrt(2)
"""The peak of a sine, over its RMS."""


@dataclass(frozen=True)
class Runs:
    """The outputs of the rounded runs of one sample. `measure_budget` says what each kind is for."""

    rounded: tensors.Tensors
    repeats: list[Arrays] = field(default_factory=list)
    truncated: list[Arrays] = field(default_factory=list)
    least_noise: Mapping[str, float] = field(default_factory=dict)
    device: Device = HOST
    """Where they were computed."""
    accumulated: list[Arrays] | None = None
    """With the errors of running sums in fp16, and filters rounded anew. None if some product cannot get them."""

    def only(self, name: str, change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> "Runs":
        """The runs of one output, without those that gave it another shape."""
        shape = self.rounded[name].shape
        repeats, truncated = (
            [{name: change(run[name])} for run in runs if run[name].shape == shape]
            for runs in (self.repeats, self.truncated)
        )
        return Runs({name: change(self.rounded[name])}, repeats, truncated, self.least_noise, self.device)

    def budget(
        self, name: str, oracle: tensors.Tensor, dtype: np.dtype, summation: Summation, ceiling: float | None
    ) -> Budget:
        """The error budget of one output."""

        def measure(device: Device) -> Budget:
            def placed(runs: list[Arrays]) -> list[tensors.Tensor]:
                return [device.put(run[name]) for run in runs if run[name].shape == oracle.shape]

            return measure_budget(
                device.put(oracle),
                device.put(self.rounded[name]),
                dtype,
                summation,
                self.least_noise.get(name, 0.0),
                ceiling=ceiling,
                repeats=placed(self.repeats),
                truncated=placed(self.truncated),
            )

        return devices.compute(self.device if _is_large(oracle) else HOST, measure)

    def elements(self, name: str, oracle: tensors.Tensor, dtype: np.dtype) -> ElementNoise | None:
        """The noise of each element of one output, if these runs show it."""
        runs = [run[name] for run in (self.rounded, *self.repeats)]
        accumulated = [run[name] for run in self.accumulated or ()]
        if self.accumulated is None or any(run.shape != oracle.shape for run in (*runs, *accumulated)):
            return None
        with np.errstate(all="ignore"):
            return measure_elements(oracle, runs, accumulated, dtype)


def _is_large(exact: tensors.Tensor) -> bool:
    return isinstance(exact, np.ndarray) and exact.size >= _MEASURED_ON_THE_DEVICE_FROM and exact.dtype == np.float64


def _shrunk(magnified: Arrays, exact: tensors.Tensors) -> Arrays:
    """The outputs with their errors at the true size."""
    outputs = {name: tensors.to_host(array) for name, array in magnified.items()}
    for name, array in outputs.items():
        if tensors.is_float(array.dtype) and array.shape == exact[name].shape:
            error = np.nan_to_num(array - exact[name], posinf=0, neginf=0)
            outputs[name] = np.asarray(exact[name] + error / _MAGNIFIED)
    return outputs


class RoundedRun:
    """A graph in its precision, with each node's result rounded. Its plain run is that of the cpu backend."""

    def __init__(self, typed: ir.Model, precision: Precision) -> None:
        self.signature = Signature.of(typed)
        self._precision = precision
        perturber = Perturber()
        emulation = emulate(typed, tf32=precision == Precision.TF32, visit=perturber)
        emulation = in_supported_opset(emulation)
        quantized.dither(emulation)
        self._sites = perturber.sites
        self._reciprocals = None if perturber.reciprocals is None else walk.name_of(perturber.reciprocals)
        self._emulation = emulation

    @functools.cached_property
    def _engine(self) -> CpuEngine:
        return CpuEngine(self._emulation, self.signature, World())

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self._emulation, wide=False)

    def runs(self, inputs: tensors.Tensors, evaluation: Evaluation, *, in_place: bool = False) -> Runs:
        """All the runs that a budget is measured on. `evaluation` is the oracle's, for the same inputs.

        With `in_place`, large outputs may stay on its device, in float32.
        """
        with np.errstate(all="ignore"):
            return devices.compute(evaluation.device, functools.partial(self._runs, inputs, evaluation, in_place))

    def _runs(self, inputs: tensors.Tensors, evaluation: Evaluation, in_place: bool, device: Device) -> Runs:
        large = [name for name, values in evaluation.values.items() if in_place and _is_large(values)]
        compute = self._computer(device, evaluation, large)
        feeds = {name: device.put(array) for name, array in self._feeds(inputs).items()}
        small = [
            name
            for name, port in self.signature.outputs.items()
            if tensors.is_float(port.dtype) and 0 < evaluation.values[name].size < _SMALL_BELOW
        ]
        count = int(np.clip(_WORK_OF_REPEATS / max(1, evaluation.work), _REPEATS[0], _REPEATS[-1]))
        repeats = [compute(feeds | self._sizes(self._rounded_anew(run))) for run in range(count if self._sites else 0)]
        truncated = []
        if self._can_truncate(evaluation):
            for run in range(_REPEATS[-1] if small else _TRUNCATED_RUNS):
                truncated.append(compute(feeds | self._sizes(self._truncating(run, evaluation))))
        if self._reciprocals and self._precision in HALF_PRECISIONS:
            truncated.append(_shrunk(compute(feeds | self._sizes({self._reciprocals: _MAGNIFIED})), evaluation.values))
        accumulated = None
        if self._can_accumulate(evaluation):
            differs = any(site.taps or site.coarseness for site in self._sites)
            runs = range(_ACCUMULATED_RUNS if differs else 0)
            accumulated = [compute(feeds | self._sizes(self._accumulating(run, evaluation))) for run in runs]
        ports = self.signature.outputs
        plain = {
            name: array if tensors.is_torch(array) else tensors.convert(array, ports[name].dtype)
            for name, array in compute(feeds).items()
        }
        least_noise = self._least_noise(compute, inputs, evaluation.values, small)
        return Runs(plain, repeats, truncated, least_noise, device, accumulated)

    def _computer(self, device: Device, evaluation: Evaluation, in_place: list[str]) -> Compute:
        """On the host one session is the fastest, where it is right and can hold all weights and attention's scores."""
        held = sum(tensor.nbytes for _, tensor in saving.weights(self._emulation))
        fits = not evaluation.in_blocks and held <= resources.memory() // _SHARE_FOR_A_SESSION
        wrong = any(ops.of(node).wrong_in_runtime(node) for node in walk.all_nodes(self._emulation.graph))
        if device is HOST and fits and not wrong:
            return self._engine.compute
        return lambda feeds: Run(self._program, device).outputs(feeds, self.signature.outputs, in_place=in_place)

    def _feeds(self, inputs: tensors.Tensors) -> Arrays:
        """What the plain run is fed."""
        return emulation_inputs(self.signature.conform(inputs)) | self._sizes({})

    def _sizes(self, sizes: Mapping[str, Any]) -> Arrays:
        feeds = {}
        if self._reciprocals:
            feeds[self._reciprocals] = np.array(sizes.get(self._reciprocals, 0.0), np.float32)
        for site in self._sites:
            for name in (site.amplitude, site.frequency):
                feeds[name] = np.array(sizes.get(name, 0.0), np.float32)
            for name in filter(None, (site.gain, site.grid, site.coarseness)):
                feeds[name] = np.array(sizes.get(name, 1.0), np.float32)
            if site.taps:
                feeds[site.taps] = np.full(site.filter_shape, sizes.get(site.taps, 1.0), np.float32)
        return feeds

    def _rounded_anew(self, run: int) -> dict[str, float]:
        """Each product's operand moves by a little less than a rounding. All later roundings then fall otherwise."""
        sizes = {}
        draws = seeded.integers(f"repeat/{run}", (len(self._sites), 2), 1 << 16) / (1 << 16)
        for site, (first, second) in zip(self._sites, draws, strict=True):
            sizes[site.amplitude] = self._error_at(site)
            sizes[site.frequency] = 300 * (1 + first)
            if site.grid:
                sizes[site.grid] = 0.55 + 0.4 * second
        return sizes

    def _error_at(self, site: Site) -> float:
        if site.approximation:
            return site.approximation.amplitude
        roundoff = float(ml_dtypes.finfo(numpy_type(site.dtype)).eps) / 2
        if site.after_softmax and site.dtype == ir.DataType.FLOAT16:  # fused attention sums and rescales them in fp16
            return roundoff
        if site.dtype == FLOAT and self._precision == Precision.TF32:
            roundoff = Precision.TF32.roundoff
        return ONE_ROUNDING * roundoff

    def _can_truncate(self, evaluation: Evaluation) -> bool:
        """In half types rounding hides truncation. Nothing can be added inside a recurrent node or a plugin."""
        reached = {site.label for site in self._sites if site.gain}
        has_tanh = any(site.approximation and site.approximation.tanh for site in self._sites)
        is_wide = self._precision in (Precision.FP32, Precision.TF32)
        return is_wide and bool(reached or has_tanh) and reached.issuperset(evaluation.products)

    def _truncating(self, run: int, evaluation: Evaluation) -> dict[str, float]:
        """Shrinkages can cancel, and not every kernel truncates. So in every third run only half of them shrink."""
        sizes = self._rounded_anew(run)
        spared = seeded.integers(f"truncation/{run}", (len(self._sites),), 2) * (run % 3 == 2)
        for site, is_spared in zip(self._sites, spared, strict=True):
            if site.approximation and site.approximation.tanh:
                sizes[site.amplitude] = _PEAK * TENSOR_CORES.tanh_limit * site.approximation.tanh
            if site.gain:
                shrinkage = TENSOR_CORES.shrinkage(evaluation.products.get(site.label, 0))
                if self._precision == Precision.TF32:
                    shrinkage += TENSOR_CORES.TF32_SHRINKAGE
                else:
                    sizes[site.amplitude] = _PEAK * TENSOR_CORES.TRUNCATION_SCATTER * shrinkage
                sizes[site.gain] = 1.0 if is_spared else 1 - shrinkage
        return sizes

    def _can_accumulate(self, evaluation: Evaluation) -> bool:
        """Only the half types get a noise for each element. In fp32 and tf32 truncation has a budget of its own."""
        reached = {site.label for site in self._sites if site.gain}
        has_elements = any(map(can_be_measured, evaluation.values.values()))
        is_half = self._precision in HALF_PRECISIONS
        return is_half and has_elements and bool(reached) and reached.issuperset(evaluation.products)

    def _accumulating(self, run: int, evaluation: Evaluation) -> dict[str, Any]:
        """A running sum is as large as its terms make it by chance, or as its result. Its error has a part of each.

        A filter is also rounded anew, as it is once a builder has folded a scale into it.
        """
        sizes: dict[str, Any] = self._rounded_anew(_REPEATS.stop + run)
        if self._reciprocals:
            sizes[self._reciprocals] = run % 2
        terms = {**evaluation.products, **evaluation.padded_products}
        rounding = ONE_ROUNDING * self._precision.roundoff
        for site in self._sites:
            has_half_sums = site.gain and site.dtype == ir.DataType.FLOAT16
            roundings = TENSOR_CORES.fp16_roundings(terms.get(site.label, 0)) if has_half_sums else 0.0
            if site.taps:
                draws = seeded.normal(f"taps/{run}/{site.label}", site.filter_shape)
                sizes[site.taps] = 1 + rounding * math.sqrt(1 + roundings) * draws
            elif roundings:
                sizes[site.amplitude] = math.hypot(sizes[site.amplitude], _PEAK * rounding * math.sqrt(roundings))
            if site.coarseness:
                sizes[site.coarseness] = 1 + math.sqrt(roundings) * self._precision.roundoff / Precision.FP32.roundoff
        return sizes

    def _least_noise(
        self, compute: Compute, inputs: tensors.Tensors, exact: tensors.Tensors, small: list[str]
    ) -> dict[str, float]:
        """The error of a single number can be tiny by luck. Dithering the inputs makes every rounding fall anew."""
        if not small or not any(tensors.is_float(values.dtype) for values in inputs.values()):
            return {}
        errors: dict[str, list[float]] = {name: [] for name in small}
        for run in range(7):
            dithered = {name: self._dithered(values, f"dither/{name}/{run}") for name, values in inputs.items()}
            outputs = compute(self._feeds(dithered))
            for name in small:
                if outputs[name].shape == exact[name].shape:
                    with np.errstate(invalid="ignore"):
                        error = tensors.wide(outputs[name]) - exact[name]
                    errors[name].append(float(np.sqrt(np.mean(np.where(np.isfinite(error), error, 0) ** 2))))
        # The median, because dither may change a comparison or a Floor; twice it, because there are so few runs.
        return {name: 2 * float(np.median(found)) for name, found in errors.items() if found}

    def _dithered(self, values: np.ndarray, seed: str) -> np.ndarray:
        """Whole numbers stay: they may be masks, counts or indices."""
        if not tensors.is_float(values.dtype):
            return values
        exact = tensors.wide(values)
        factor = 1 + seeded.normal(seed, values.shape).astype(np.float64) * self._precision.roundoff / 2
        return np.where(exact == np.round(exact), exact, exact * factor)
