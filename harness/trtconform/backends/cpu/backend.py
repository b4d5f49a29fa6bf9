"""The cpu backend. On one rank it is also the rounded run that error budgets are measured on."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from trtconform import ops
from trtconform._util import resources, tensors
from trtconform.backends.base import Bindings, BuildOptions, Engine, Plan
from trtconform.backends.cpu.stages import open_stages
from trtconform.backends.cpu.stopwatch import HostStopwatch
from trtconform.errors import InputError, RunError, SetupError
from trtconform.graph import packing, quantized, walk
from trtconform.graph.extract import mark_outputs
from trtconform.graph.loading import ModelSource, load_graph
from trtconform.graph.runtime import in_supported_opset
from trtconform.graph.signature import Signature
from trtconform.graph.types import HALF_TYPES, element_types
from trtconform.graph.widen import emulate, emulation_inputs
from trtconform.model.arithmetic import Arithmetic
from trtconform.model.precision import Precision
from trtconform.model.recording import Trace
from trtconform.model.result import BY_REFERENCE
from trtconform.plugins import catalog
from trtconform.processes.world import World
from trtconform.target.rounds import Stopwatch

_RETURNED_TYPES = {"FLOAT", "DOUBLE", "INT8", "UINT8", "INT32", "INT64", "BOOL", *(half.name for half in HALF_TYPES)}


class CpuBackend:
    """Computes each node in float32, and rounds its result to the type that the graph declares."""

    name = "cpu"
    arithmetic = Arithmetic.ieee()
    judges_kernels_by_default = False

    def identity(self) -> Mapping[str, Any]:
        return {"onnxruntime": onnxruntime.__version__}

    def compile(self, model: ir.Model, options: BuildOptions) -> Plan:
        if options.debug:
            model = mark_outputs(model, _inner_tensors(model))
        emulation = _emulation(model, options.precision)
        referred = [node.op_type for node in walk.all_nodes(model.graph) if catalog.needs_reference(node)]
        return Plan(packing.pack(emulation), plugins=dict.fromkeys(referred, BY_REFERENCE))

    def why_no_debug_engine(self, model: ir.Model) -> str | None:
        return None

    def enter(self, world: World) -> bool:
        return False

    def load(self, plan: Plan, signature: Signature, precision: Precision, world: World) -> Engine:
        return CpuEngine(packing.unpack(plan.data), signature, world)

    def open_plan(self, path: Path, model: Signature) -> tuple[Plan, Signature]:
        raise SetupError(f"{path.name} is a plan, which runs only on the tensorrt backend, with a GPU.")

    def is_usable(self) -> bool:
        return True

    def connect(self, engine: Engine) -> None:
        """The engine's world is all that it needs."""

    def close(self) -> None:
        """Nothing outlives the engines."""


class CpuEngine(Engine):
    """The stages of one emulated graph."""

    clock = "host clock"

    def __init__(self, emulation: ir.Model, signature: Signature, world: World) -> None:
        super().__init__(signature, world)
        threads = max(1, min(resources.threads(), resources.cores() // world.local.size))
        self._stages, self._weights = open_stages(emulation, threads, world)
        self._returned = [walk.name_of(value) for value in emulation.graph.outputs]
        self._emulation = emulation if threads > 1 else None

    def use_one_thread(self) -> None:
        """Threads that wait for each other on a busy machine make a time vary by a third from run to run."""
        if self._emulation:
            self._stages, self._weights = open_stages(self._emulation, 1, self.world)
            self._emulation = None

    def _prepare(self, inputs: Mapping[str, np.ndarray], profile: int) -> Bindings:
        return _Bindings(self, emulation_inputs(inputs))

    def compute(self, inputs: Mapping[str, np.ndarray], names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        values = {**self._weights, **inputs}
        for stage in self._stages:
            values.update(stage.run(values))
        return {name: values[name] for name in names or self.signature.outputs}

    def trace(self, inputs: tensors.Tensors, *, profile: int = 0, most_bytes: int = 1 << 40) -> Trace:
        bindings = self.prepare(inputs, profile=profile)
        assert isinstance(bindings, _Bindings)
        named = self.compute(bindings.inputs, self._returned)
        if (size := sum(array.nbytes for array in named.values())) > most_bytes:
            raise RunError(f"its inner tensors take {size >> 20:,} MiB. Use smaller shapes.")
        bindings.results = {name: named[name] for name in self.signature.outputs}
        return Trace(bindings.outputs(on_device=False), named=named)


@dataclass
class _Bindings:
    engine: CpuEngine
    inputs: Mapping[str, np.ndarray]
    results: dict[str, np.ndarray] = field(default_factory=dict)

    def run(self) -> float:
        start = time.perf_counter()
        self.results = self.engine.compute(self.inputs)
        return time.perf_counter() - start

    def stopwatch(self, *, flush_l2: bool = False) -> Stopwatch:
        if flush_l2:
            raise InputError("only a GPU's L2 cache can be flushed. Drop --flush-l2 on the cpu backend.")
        self.engine.use_one_thread()
        return HostStopwatch(self.run)

    def blank(self) -> None:
        self.results = {}

    def outputs(self, on_device: bool) -> dict[str, tensors.Tensor]:
        ports = self.engine.signature.outputs
        return {name: tensors.convert(each, ports[name].dtype).copy() for name, each in self.results.items()}


def _inner_tensors(model: ir.Model) -> list[str]:
    """The results of the graph's nodes that ONNX Runtime can return as arrays."""
    types = element_types(model)

    def is_array(value: ir.Value, node: ir.Node) -> bool:
        if node.op_type == "Constant" or any(ops.of(near).containers for near in (node, *value.consumers())):
            return False
        return value in types and types[value].name in _RETURNED_TYPES

    return [walk.name_of(value) for node in model.graph for value in walk.results(node) if is_array(value, node)]


def _emulation(typed: ir.Model, precision: Precision) -> ir.Model:
    return in_supported_opset(emulate(typed, tf32=precision == Precision.TF32))


def open_engine(typed: ModelSource, precision: Precision, *, dithered: bool = False) -> Engine:
    """A one-rank engine for a graph that is already in `precision`. See `quantized.dither` for `dithered`."""
    model = load_graph(typed)
    emulation = _emulation(model, precision)
    if dithered:
        quantized.dither(emulation)
    return CpuEngine(emulation, Signature.of(model), World())
